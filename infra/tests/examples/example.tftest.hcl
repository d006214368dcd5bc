# Run once for each file in examples/, given as -var-file.

mock_provider "aws" {
  mock_data "aws_caller_identity" { defaults = { account_id = "123456789012" } }
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_data "aws_region" { defaults = { region = "us-east-2" } }
  mock_data "aws_subnet" { defaults = { availability_zone = "us-east-2a" } }
  mock_data "aws_ec2_instance_type" { defaults = { maximum_network_cards = 32, efa_maximum_interfaces = 32 } }
  mock_data "aws_ec2_instance_type_offerings" { defaults = { locations = ["us-east-2a"] } }
  mock_data "aws_iam_role" { defaults = { arn = "arn:aws:iam::123456789012:role/mock", unique_id = "AROAMOCK" } }
  mock_data "aws_eks_cluster" {
    defaults = {
      access_config             = [{ authentication_mode = "API", bootstrap_cluster_creator_admin_permissions = true }]
      certificate_authority     = [{ data = "Y2E=" }]
      kubernetes_network_config = [{ service_ipv4_cidr = "172.20.0.0/16", service_ipv6_cidr = "", ip_family = "ipv4", elastic_load_balancing = [] }]
      vpc_config = [{
        vpc_id                 = "vpc-1", cluster_security_group_id = "sg-1", security_group_ids = [], subnet_ids = []
        endpoint_public_access = false, endpoint_private_access = true, public_access_cidrs = []
      }]
    }
  }
  mock_resource "aws_eks_cluster" {
    defaults = { certificate_authority = [{ data = "Y2E=" }] }
  }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::123456789012:role/mock" } }
  mock_resource "aws_iam_policy" { defaults = { arn = "arn:aws:iam::123456789012:policy/mock" } }
  mock_resource "aws_iam_instance_profile" { defaults = { arn = "arn:aws:iam::123456789012:instance-profile/mock" } }
  mock_resource "aws_launch_template" { defaults = { id = "lt-1" } }
  mock_resource "aws_lambda_function" { defaults = { arn = "arn:aws:lambda:us-east-2:123456789012:function:mock" } }
  mock_resource "aws_cloudwatch_event_rule" { defaults = { arn = "arn:aws:events:us-east-2:123456789012:rule/mock" } }
  mock_resource "aws_lb" { defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:123456789012:loadbalancer/net/mock/1", dns_name = "mock.example" } }
  mock_resource "aws_lb_target_group" { defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:123456789012:targetgroup/mock/1" } }
  mock_resource "aws_sns_topic" { defaults = { arn = "arn:aws:sns:us-east-2:123456789012:mock" } }
}

mock_provider "helm" {}
mock_provider "kubernetes" {}
mock_provider "tls" {}

run "the_example_plans" {
  command = plan

  assert {
    condition     = output.groups == { for key in keys(var.node_groups) : key => "pytorch-gpu-dev-gpu-nodes-${key}" }
    error_message = "The example's groups are not all there."
  }

  assert {
    condition     = strcontains(output.environment, "export GPUSLICE_USER_ROLES='AROAMOCK'\n")
    error_message = "The functions do not trust the users' role."
  }

  assert {
    condition = toset([
      for name in concat(local.open_settings, keys(module.control_plane.settings)) : trimsuffix(trimprefix(name, "GPUSLICE_"), "_SECONDS")
      ]) == toset([
      for name in flatten([for cell in regexall("(?m)^\\| `[^|]+", file("../docs/configuration.md")) : regexall("[A-Z][A-Z_.]+", cell)]) :
      name if !startswith(name, "GPUSLICE_")
    ])
    error_message = "Each setting of docs/configuration.md, and no other, must be set here or be in local.open_settings."
  }
}
