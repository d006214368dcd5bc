# From an empty AWS account: a VPC, a cluster and the service. See docs/deploy.md.

region       = "us-east-2"
cluster_name = "gpuslice"
new_cluster  = { zones = ["us-east-2a", "us-east-2b", "us-east-2c"] }

user_roles          = ["ml-engineer"]
cluster_admin_roles = ["platform-admin"] # The role that runs `make deploy`.
ssh_cidrs           = ["203.0.113.0/24"]
alarm_emails        = ["gpu-oncall@example.com"]

node_groups = {
  # No node until someone waits for one, and none again once they are idle.
  t4       = { max_size = 4 }
  cpu-spot = { max_size = 2, spot = true }

  # Sliced to suit the queue.
  h100 = { max_size = 1, on_demand_slicing = true }
}
