# whywait in one process, on PostgreSQL. First store its settings:
#   nomad var put nomad/jobs/whywait DATABASE_URL=... WHYWAIT_SECRET_KEY=... WHYWAIT_URL=... NOMAD_ADDR=... NOMAD_TOKEN=...
variable "image" {
  type        = string
  description = "An image built from the Dockerfile."
}

job "whywait" {
  # It explains a full cluster, so it should not be the one that waits.
  priority = 90

  group "whywait" {
    network {
      port "http" {
        to = 8000
      }
    }

    service {
      name     = "whywait"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/readyz"
        interval = "10s"
        timeout  = "6s"
      }
    }

    task "whywait" {
      driver = "docker"

      config {
        image = var.image
        ports = ["http"]
        # Nomad sets NOMAD_NAMESPACE to this job's own, and whywait should follow them all.
        entrypoint = ["/usr/bin/env", "-u", "NOMAD_NAMESPACE", "whywait"]
        args       = ["up", "--host", "0.0.0.0"]
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-EOT
          {{ with nomadVar "nomad/jobs/whywait" }}{{ range .Tuples }}
          {{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}
        EOT
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
