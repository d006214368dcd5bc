locals {
  own_image = "${aws_ecr_repository.image.repository_url}:latest"
}

resource "aws_ecr_repository" "image" {
  name = "${local.function_prefix}-box"

  image_scanning_configuration {
    scan_on_push = true
  }
}

resource "aws_ecr_lifecycle_policy" "image" {
  repository = aws_ecr_repository.image.name
  policy = jsonencode({
    rules = [{
      rulePriority = 1
      description  = "Forget images that a later push has replaced"
      selection    = { tagStatus = "untagged", countType = "sinceImagePushed", countUnit = "days", countNumber = 30 }
      action       = { type = "expire" }
    }]
  })
}
