# The gateway's image, host key and Kubernetes objects.

data "aws_region" "this" {}

locals {
  manifest_file = "${path.module}/../../schema/gateway.yaml"

  # With its blanks unfilled, for the figures that other resources need before any is known.
  objects    = [for document in split("\n---", file(local.manifest_file)) : yamldecode(document)]
  deployment = one([for object in local.objects : object.spec if object.kind == "Deployment"])

  # A plan can be made before `make package`. An apply would then stop at the push.
  image_digest = try(jsondecode(file("${var.image_dir}/index.json")).manifests[0].digest, "not-built")
  host_key     = trimspace(tls_private_key.host.public_key_openssh)
}

resource "aws_ecr_repository" "this" {
  name         = var.name
  force_delete = true # Every deploy can build the image again.
}

resource "aws_ecr_lifecycle_policy" "this" {
  repository = aws_ecr_repository.this.name
  policy = jsonencode({
    rules = [{
      rulePriority = 1
      description  = "Keep the last twenty builds"
      selection    = { tagStatus = "any", countType = "imageCountMoreThan", countNumber = 20 }
      action       = { type = "expire" }
    }]
  })
}

resource "terraform_data" "image" {
  input            = "${aws_ecr_repository.this.repository_url}@${local.image_digest}"
  triggers_replace = [aws_ecr_repository.this.repository_url, local.image_digest]

  provisioner "local-exec" {
    interpreter = ["python3", "${path.module}/../../gateway_image.py", data.aws_region.this.region, aws_ecr_repository.this.name]
    command     = var.image_dir
  }
}

resource "tls_private_key" "host" {
  algorithm = "ED25519"
}

resource "kubernetes_secret_v1" "host_key" {
  metadata {
    name      = "host-key"
    namespace = "gpuslice-gateway"
    # This also makes the Secret wait for its namespace, which is made with the boxes'.
    labels = { "gpuslice/serves" = var.box_namespace }
  }

  data = { host_key = tls_private_key.host.private_key_openssh }
}

resource "helm_release" "this" {
  name      = "gpuslice-gateway"
  namespace = "kube-system"
  chart     = "${path.module}/../cluster-setup/manifests"

  values = [yamlencode({
    objects = [
      for document in split("\n---", templatefile(local.manifest_file, {
        image     = terraform_data.image.output
        namespace = var.box_namespace
        host_key  = local.host_key
      })) : yamldecode(document)
    ]
  })]

  depends_on = [kubernetes_secret_v1.host_key, aws_eks_node_group.this]
}
