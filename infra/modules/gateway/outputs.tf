output "settings" {
  description = "The environment variables that tell the functions of the gateway."
  value = {
    GPUSLICE_GATEWAY          = "${coalesce(var.options.hostname, aws_lb.this.dns_name)}:${var.options.port}"
    GPUSLICE_GATEWAY_HOST_KEY = local.host_key
  }

  # No row names the gateway before it runs.
  depends_on = [helm_release.this, aws_lb_listener.this, aws_autoscaling_attachment.this]
}

output "dns_name" {
  description = "The load balancer's own name."
  value       = aws_lb.this.dns_name
}
