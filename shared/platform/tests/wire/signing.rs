use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_credential_types::Credentials;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use gpuslice_platform::aws::Aws;

use crate::NOON;

#[tokio::test]
async fn the_eks_token_has_the_signature_that_botocore_gives() {
    let credentials = Credentials::new("AKIDFAKE", "fake", Some("tok/en+".into()), None, "test");
    let aws = Aws::load_with(
        aws_config::from_env().region(Region::new("us-east-2")).credentials_provider(credentials),
    )
    .await;

    let token = aws
        .eks_token("dev", SystemTime::UNIX_EPOCH + Duration::from_secs(NOON.secs() as u64))
        .await
        .unwrap();

    let url = String::from_utf8(
        BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix("k8s-aws-v1.").unwrap()).unwrap(),
    )
    .unwrap();
    assert!(
        url.starts_with("https://sts.us-east-2.amazonaws.com/?Action=GetCallerIdentity&"),
        "{url}"
    );
    assert!(
        url.contains(
            "X-Amz-Signature=b3d34f20a6720a1ac9ddc283852b29654ab705d686ab6da4010f4939ac2867ff"
        ),
        "{url}"
    );
}
