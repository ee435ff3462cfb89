# whywait scaled out. Put WHYWAIT_SECRET_KEY, POSTGRES_PASSWORD and any NOMAD_* or CONCOURSE_* variables in .env.
# There, put single quotes around a value that has a $ or a #.
name: whywait

x-whywait: &whywait
  build: ..
  restart: unless-stopped
  env_file: .env
  environment:
    DATABASE_URL: postgres://whywait@postgres/whywait
    PGPASSWORD: ${POSTGRES_PASSWORD:?} # In the URL, a password would have to be escaped.
    REDIS_URL: redis://redis
    WHYWAIT_SECRET_KEY: ${WHYWAIT_SECRET_KEY:?}
    WHYWAIT_URL: ${WHYWAIT_URL:-http://localhost:8000}
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  migrate:
    <<: *whywait
    command: migrate
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy
  web:
    <<: *whywait
    command: web --host 0.0.0.0
    ports: ["127.0.0.1:8000:8000"]
  follow:
    <<: *whywait
    command: follow
  worker:
    <<: *whywait
    command: worker
  beat:
    <<: *whywait
    command: beat
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: whywait
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username whywait
      interval: 2s
      retries: 30
  redis:
    image: redis:7
    restart: unless-stopped
    command: redis-server --save ""

volumes:
  postgres:
