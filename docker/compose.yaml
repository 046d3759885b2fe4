# Upwell on CPUs, with a batch worker, Redis, Prometheus and Grafana. See docs/guides/deployment.md.
name: upwell

x-upwell: &upwell
  build:
    context: ..
    dockerfile: docker/Dockerfile.cpu
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  upwell:
    <<: *upwell
    # The worker needs the gRPC port. It asks for no key, so it is not published.
    command: [serve, --triton-arg=--grpc-address=0.0.0.0]
    environment:
      UPWELL_API_KEY: ${UPWELL_API_KEY:?put a key for the gateway in docker/.env}
      UPWELL_MODEL: ${UPWELL_MODEL:-}
      UPWELL_FLAGS: ${UPWELL_FLAGS:-}
      UPWELL_REDIS: redis://redis:6379/0
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["${UPWELL_ADDRESS:-127.0.0.1}:9000:9000"]
    volumes: ["models:/home/upwell/.cache"]
    # Only what is used takes memory. Each Triton model that gets images can use 90 MiB.
    shm_size: 2gb
    # Open requests get 25 seconds, and the exit takes up to 5 more.
    stop_grace_period: 35s

  worker:
    <<: *upwell
    command: [worker, "--url=grpc://upwell:8001"]
    environment:
      UPWELL_REDIS: redis://redis:6379/0
    # The image's check asks a gateway, and a worker has none.
    healthcheck:
      disable: true

  redis:
    image: redis:8.2-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory, 512mb]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?put a password for Grafana in docker/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/upwell.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/upwell.yaml:ro
      - ./monitoring/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/upwell.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/upwell.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  models:
  redis:
  prometheus:
  grafana:
