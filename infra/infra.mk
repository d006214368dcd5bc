# Deploying. VARS is your variables file; see docs/deploy.md.

MANAGE = python3 infra/manage.py
VARS_OPTION = $(if $(VARS),--vars '$(VARS)')

.PHONY: infra-check package wheel deploy deploy-plan deploy-env image test-deploy

infra-check: ## Check the OpenTofu code: fmt, validate, tflint and its tests
	@$(MANAGE) check

package: ## Build the zips, the gateway's image and the wheel [VARS=FILE for its catalog and pod overlay]
	@$(MANAGE) $(VARS_OPTION) package
	@$(MANAGE) wheel

wheel: ## Build only the wheel of the gpuslice command, for pip and uv
	@$(MANAGE) wheel

deploy: ## Make or update everything in AWS: VARS=FILE [YES=1 to not be asked]
	@$(MANAGE) $(VARS_OPTION) deploy $(if $(filter 1,$(YES)),--yes)

deploy-plan: ## Show what a deploy would change, apart from code: VARS=FILE
	@$(MANAGE) $(VARS_OPTION) tofu plan

deploy-env: ## Print the variables that point the gpuslice command at a deployment: VARS=FILE
	@$(MANAGE) $(VARS_OPTION) tofu output -raw environment

image: ## Build the default dev image with Docker and push it: VARS=FILE
	@$(MANAGE) $(VARS_OPTION) image

test-deploy: build package ## Deploy to the emulators and reserve a slice there
	@$(MANAGE) tools
	$(PYTEST) tests/deploy
