# Profiles this host into Pyroscope, at http://localhost:4040.
# cargo xtask package && docker compose -f deploy/compose.yaml up
services:
  gpufl:
    image: gpufl:0.1.0
    build:
      context: ../target/package
      dockerfile: ../../deploy/Dockerfile
    command: [agent, --store, /var/lib/gpufl, --pyroscope, "http://pyroscope:4040"]
    depends_on: [pyroscope]
    restart: unless-stopped
    # It must see the host's processes, their control groups and the host's name.
    pid: host
    cgroup: host
    uts: host
    gpus: all
    cap_drop: [ALL]
    cap_add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE, SYS_NICE]
    # Docker's AppArmor profile forbids inspecting processes outside containers.
    security_opt: ["apparmor=unconfined", "no-new-privileges"]
    read_only: true
    mem_limit: 1g
    # It takes little CPU time, but loses stacks if it must wait for that on a busy host.
    cpu_shares: 262144
    stop_grace_period: 30s
    volumes:
      - store:/var/lib/gpufl
      - /var/lib/gpufl-shim:/var/lib/gpufl-shim

  pyroscope:
    image: grafana/pyroscope
    restart: unless-stopped
    ports: ["127.0.0.1:4040:4040"]
    volumes:
      - profiles:/data

volumes:
  store:
  profiles:
