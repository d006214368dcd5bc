# The one address of all boxes: a Network Load Balancer in front of the gateway's nodes.

locals {
  service    = one([for object in local.objects : object.spec if object.kind == "Service"])
  node_ports = { for port in local.service.ports : port.name => port.nodePort }

  # Users whose networks are all private come in over a VPN, which does not lead to a public address.
  users_are_private = alltrue([
    for cidr in var.ssh_cidrs : can(regex("^(10|192\\.168|172\\.(1[6-9]|2\\d|3[01])|100\\.(6[4-9]|[7-9]\\d|1[01]\\d|12[0-7]))\\.", cidr))
  ])
  internal         = coalesce(var.options.internal, local.users_are_private || length(var.subnets.public) == 0)
  balancer_subnets = local.internal ? merge(var.subnets.public, var.subnets.private) : var.subnets.public
}

resource "aws_security_group" "balancer" {
  name        = "${var.name}-balancer"
  description = "The load balancer of the SSH gateway"
  vpc_id      = var.cluster.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "users" {
  for_each = var.ssh_cidrs

  security_group_id = aws_security_group.balancer.id
  cidr_ipv4         = each.value
  ip_protocol       = "tcp"
  from_port         = var.options.port
  to_port           = var.options.port
}

resource "aws_vpc_security_group_egress_rule" "to_nodes" {
  for_each = toset(["ssh", "health"])

  security_group_id            = aws_security_group.balancer.id
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "tcp"
  from_port                    = local.node_ports[each.key]
  to_port                      = local.node_ports[each.key]
}

resource "aws_lb" "this" {
  name               = var.name
  load_balancer_type = "network"
  internal           = local.internal
  subnets            = [for ids in local.balancer_subnets : ids[0]]
  security_groups    = [aws_security_group.balancer.id]

  # There may be more zones than replicas, and every address must work when one replica is down.
  enable_cross_zone_load_balancing = true

  lifecycle {
    precondition {
      condition     = length(local.balancer_subnets) > 0
      error_message = "A public gateway needs a public subnet. Set public_subnet_ids, or gateway = { internal = true }."
    }
  }
}

resource "aws_lb_target_group" "this" {
  name     = var.name
  vpc_id   = var.cluster.vpc_id
  protocol = "TCP"
  port     = local.node_ports.ssh

  # A replica closes this port as soon as it is told to stop, and its SSH port only later.
  health_check {
    protocol            = "TCP"
    port                = local.node_ports.health
    interval            = 5
    timeout             = 3
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }

  # By default the load balancer would cut the logins of a replica that is draining.
  target_health_state {
    enable_unhealthy_connection_termination = false
    unhealthy_draining_interval             = local.deployment.template.spec.terminationGracePeriodSeconds
  }
}

resource "aws_lb_listener" "this" {
  load_balancer_arn = aws_lb.this.arn
  protocol          = "TCP"
  port              = var.options.port

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this.arn
  }
}

resource "aws_autoscaling_attachment" "this" {
  autoscaling_group_name = try(aws_eks_node_group.this.resources[0].autoscaling_groups[0].name, "")
  lb_target_group_arn    = aws_lb_target_group.this.arn
}

resource "aws_cloudwatch_metric_alarm" "replicas" {
  alarm_name          = "${var.name}-replicas"
  alarm_description   = "A replica of the SSH gateway has been down for ten minutes. Run `gpuslice doctor`."
  comparison_operator = "LessThanThreshold"
  threshold           = local.deployment.replicas
  evaluation_periods  = 2
  treat_missing_data  = "breaching"
  actions_enabled     = var.alarm.enabled
  alarm_actions       = [var.alarm.topic_arn]
  ok_actions          = [var.alarm.topic_arn]

  namespace   = "AWS/NetworkELB"
  metric_name = "HealthyHostCount"
  dimensions  = { LoadBalancer = aws_lb.this.arn_suffix, TargetGroup = aws_lb_target_group.this.arn_suffix }
  statistic   = "Maximum"
  period      = 300

  depends_on = [helm_release.this]
}
