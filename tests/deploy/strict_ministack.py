"""Starts ministack, with one correction to how it evaluates policies.

For a role's session, AWS gives aws:PrincipalArn as the role's ARN and ministack as the session's.
"""

import importlib
import re
from typing import Any

evaluator: Any = importlib.import_module("ministack.core.iam_evaluator")
resolve = evaluator._resolve_condition_key


def resolve_as_aws_does(key: str, context: Any) -> Any:
    value = resolve(key, context)
    if key.lower() != "aws:principalarn":
        return value
    return re.sub(r":sts::(\d+):assumed-role/([^/]+)/.*", r":iam::\1:role/\2", value)


evaluator._resolve_condition_key = resolve_as_aws_does
importlib.import_module("ministack.app").main()
