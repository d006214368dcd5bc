mock_provider "aws" {
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_data "aws_ec2_instance_type_offerings" { defaults = { locations = ["us-east-2a", "us-east-2b"] } }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::123456789012:role/mock" } }
  mock_resource "aws_launch_template" { defaults = { id = "lt-1" } }
  mock_resource "aws_lb" { defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:123456789012:loadbalancer/net/mock/1", dns_name = "mock.example" } }
  mock_resource "aws_lb_target_group" { defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:123456789012:targetgroup/mock/1" } }
}

mock_provider "helm" {}
mock_provider "kubernetes" {}
mock_provider "tls" {}

variables {
  name                  = "gpuslice-gateway"
  options               = {}
  ssh_cidrs             = ["203.0.113.0/24", "10.0.0.0/8"]
  cluster               = { name = "c", version = "1.34", vpc_id = "vpc-1" }
  security_group_ids    = ["sg-1"]
  box_security_group_id = "sg-2"
  box_namespace         = "gpu-dev"
  image_dir             = "absent"
  alarm                 = { topic_arn = "arn:aws:sns:us-east-2:123456789012:mock", enabled = true }
  tags                  = {}
  subnets = {
    public  = { us-east-2a = ["public-a", "public-a2"], us-east-2c = ["public-c"] }
    private = { us-east-2a = ["private-a"], us-east-2b = ["private-b"], us-east-2c = ["private-c"] }
  }
}

run "a_public_gateway_has_private_nodes_and_is_open_only_to_ssh_cidrs" {
  command = plan
  module { source = "./modules/gateway" }

  assert {
    condition     = !aws_lb.this.internal && aws_lb.this.subnets == toset(["public-a", "public-c"])
    error_message = "A public load balancer takes one public subnet in each zone."
  }

  assert {
    condition     = aws_eks_node_group.this.subnet_ids == toset(["private-a"])
    error_message = "The nodes must be private, and in zones that have both the load balancer and their type."
  }

  assert {
    condition = toset([
      for rule in aws_vpc_security_group_ingress_rule.users : "${rule.cidr_ipv4} ${rule.from_port}-${rule.to_port}"
    ]) == toset(["203.0.113.0/24 22-22", "10.0.0.0/8 22-22"])
    error_message = "The load balancer must be open only to ssh_cidrs."
  }

  assert {
    condition = alltrue([
      for rule in concat(values(aws_vpc_security_group_ingress_rule.from_balancer), values(aws_vpc_security_group_ingress_rule.boxes)) :
      rule.cidr_ipv4 == null
    ])
    error_message = "No node may be open to a network."
  }

  assert {
    condition     = !aws_lb_target_group.this.target_health_state[0].enable_unhealthy_connection_termination
    error_message = "A draining replica must keep its logins."
  }

  assert {
    condition     = output.settings.GPUSLICE_GATEWAY == "mock.example:22"
    error_message = "The functions are not told the load balancer's name."
  }
}

run "users_on_private_networks_get_an_internal_gateway" {
  command = plan
  module { source = "./modules/gateway" }
  variables {
    ssh_cidrs = ["10.8.0.0/16", "172.20.0.0/16", "100.64.0.0/10"]
    options   = { hostname = "gpu.example.com", port = 443 }
  }

  assert {
    condition     = aws_lb.this.internal && aws_lb.this.subnets == toset(["private-a", "private-b", "private-c"])
    error_message = "No private network can reach a public load balancer under its own address."
  }

  assert {
    condition     = output.settings.GPUSLICE_GATEWAY == "gpu.example.com:443" && aws_lb_listener.this.port == 443
    error_message = "The operator's name and port are not used."
  }
}

run "a_public_gateway_needs_a_public_subnet" {
  command = plan
  module { source = "./modules/gateway" }
  variables {
    options = { internal = false }
    subnets = { public = {}, private = { us-east-2a = ["private-a"] } }
  }

  expect_failures = [aws_lb.this, aws_eks_node_group.this]
}
