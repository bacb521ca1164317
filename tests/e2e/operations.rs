//! Running the agent as a service: metrics, health, configuration and permissions.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::support::{
    Agent, Cgroup, NOBODY, Running, Session, TIMEOUT, assert_mentions, program, run, totals,
    wait_until,
};

const READINGS: &str = "
    SELECT DISTINCT device_uuid[-1], gpu_utilization_percent, memory_utilization_percent,
        memory_used_bytes, power_watts, power_limit_watts, energy_joules, temperature_celsius,
        sm_clock_mhz, memory_clock_mhz, throttle_reasons, ecc_corrected, ecc_uncorrected,
        pcie_rx_bytes_per_second, pcie_tx_bytes_per_second, nvlink_rx_bytes, nvlink_tx_bytes
    FROM device_metrics ORDER BY 1";

/// An agent that has traced five launches of a job, and read its meters since.
pub fn agent_after_five_launches(session: Session, flags: &[&str]) -> (Agent, Running, Session) {
    let session = session.with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let session = session.with("CUDA_SIM_NVML_PID", job.pid());
    let agent = Agent::of(
        &session,
        &job,
        &[&["--metrics-interval", "100ms"], flags].concat(),
    );
    agent.wait_for(1, "traced");
    job.ask("work 5");
    wait_until("they are counted", || agent.metric("launches_total") == 5.0);
    let memory = || agent.metric("host_cpu_utilization_ratio") + agent.metric("host_memory");
    let before = memory();
    wait_until("the meters are read again", || memory() != before);
    (agent, job, session)
}

#[test]
fn device_process_and_host_metrics_are_stored() {
    let (agent, _job, _session) = agent_after_five_launches(Session::new(), &[]);
    let store = agent.stop();
    let rest =
        "30|2147483648|250.5|700.0|9000.5|61|1400|2600|sw_power_cap|5|1|2048000|1024000|4096|3072";
    assert_eq!(
        store.sql(READINGS),
        [format!("0|70|{rest}"), format!("1|71|{rest}")]
    );
    assert_eq!(
        store.sql(
            "SELECT DISTINCT memory_used_bytes
             FROM process_metrics JOIN kernels USING (process_id, device_uuid)"
        ),
        ["1073741824"]
    );
    let query = "SELECT bool_and(memory_used_bytes < memory_total_bytes) FROM host_metrics";
    assert_eq!(store.sql(query), ["true"]);
}

#[test]
fn a_query_that_nvml_refuses_is_null_and_tracing_goes_on() {
    let refusals = "Utilization,Power,Ecc,Reasons,Pcie,Field,Processes";
    let session = Session::new()
        .with("CUDA_SIM_NVML_REFUSE", refusals)
        .with("CUDA_SIM_DEVICES", 1);
    let (agent, _job, _session) = agent_after_five_launches(session, &[]);
    let store = agent.stop();
    assert_eq!(
        store.sql(READINGS),
        ["0|null|null|2147483648|null|null|9000.5|61|1400|2600|null|null|null|null|null|null|null"]
    );
    assert_eq!(store.kernel_counts(), totals([("work", 5)]));
}

#[test]
fn with_no_driver_it_starts_and_says_what_is_off() {
    let session = Session::new().with("CUDA_SIM_DEVICES", 0);
    let job = Running::start(&mut session.command(&["cat"]));
    let store = Agent::of(&session, &job, &[]).stop();
    assert_mentions(&store.run.stderr, &["device metrics are off", "driver"]);
    assert!(store.kernel_counts().is_empty());
}

#[test]
fn idle_connections_do_not_delay_a_health_check_and_are_closed() {
    let (agent, job, _session) = agent_after_five_launches(Session::new(), &[]);
    let idle = [(); 100].map(|()| TcpStream::connect(agent.address()).unwrap());
    assert!(agent.get("/healthz").starts_with("HTTP/1.1 200"));
    // The answer came before the newest idle connection timed out.
    let mut newest = &idle[99];
    newest.set_nonblocking(true).unwrap();
    assert_eq!(
        newest.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    newest.set_nonblocking(false).unwrap();
    for mut connection in idle {
        connection.set_read_timeout(Some(TIMEOUT)).unwrap();
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
    job.finish().succeeded();
    agent.stop();
}

#[test]
fn the_server_answers_only_short_get_and_head_requests() {
    let (agent, job, _session) = agent_after_five_launches(Session::new(), &[]);
    let ask = |request: &str| {
        let mut stream = TcpStream::connect(agent.address()).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        // A server that closes before it has read everything resets the connection.
        let mut response = String::new();
        let _ = stream.read_to_string(&mut response);
        response
    };
    let head = ask("HEAD /healthz HTTP/1.1\r\n\r\n");
    assert_mentions(
        &head,
        &[
            "HTTP/1.1 200 OK",
            "Content-Type: text/plain; version=0.0.4; charset=utf-8",
            "X-Content-Type-Options: nosniff",
            "Allow: GET, HEAD",
            "Content-Length: 3",
            "Connection: close",
        ],
    );
    assert_eq!(ask("GET /healthz?a=b HTTP/1.1\r\n\r\n"), head + "ok\n");
    for path in ["/metrics", "/other"] {
        let response = ask(&format!("POST {path} HTTP/1.1\r\n\r\n"));
        assert_mentions(&response, &["HTTP/1.1 405", "Allow: GET, HEAD", "use GET"]);
    }
    assert_mentions(&ask("not HTTP\r\n\r\n"), &["HTTP/1.1 400"]);
    let endless = format!("GET /healthz HTTP/1.1\r\nA: {}", "a".repeat(40_000));
    assert_mentions(&ask(&endless), &["HTTP/1.1 431"]);
    job.finish().succeeded();
    agent.stop();
}

#[test]
fn metrics_and_health_are_served_on_loopback() {
    let (agent, job, _session) = agent_after_five_launches(Session::new(), &[]);
    assert!(agent.address().starts_with("127.0.0.1:"));
    assert!(agent.get("/healthz").starts_with("HTTP/1.1 200"));
    assert!(agent.get("/other").starts_with("HTTP/1.1 404"));
    let of_job = format!("gpu_time_seconds_total{{pid=\"{}\"", job.pid());
    assert_eq!(agent.metric(&of_job), 5e-6);
    assert_eq!(agent.metric("device_power_watts"), 2.0 * 250.5);
    assert_eq!(agent.metric("losses_total"), 0.0);
    assert!(agent.metric("agent_cpu_seconds_total") > 0.0);
    let states = ["no_shim", "no_cupti", "paused", "conflict"];
    let zeroes = states.map(|state| format!("gpufl_processes{{state=\"{state}\"}} 0\n"));
    assert_mentions(
        &agent.get("/metrics"),
        &zeroes.each_ref().map(String::as_str),
    );
    job.finish().succeeded();
    agent.wait_for(0, "traced");
}

#[test]
fn a_live_store_can_be_read_by_its_group_and_never_by_the_world() {
    let group = NOBODY.to_string();
    let (agent, _job, session) = agent_after_five_launches(Session::new(), &["--group", &group]);
    let wrong = [
        "!",
        "-gid",
        &group,
        "-o",
        "!",
        "-perm",
        "-g+r",
        "-o",
        "-perm",
        "/o+rw,g+w",
    ];
    let wrong_in = |store| run(session.command(&["find", store]).args(wrong)).stdout;
    wait_until("a report of the live store has the kernels", || {
        run(&mut session.gpufl(&["report", agent.store()]))
            .stdout
            .contains("work")
    });
    let live = agent.store().to_owned();
    assert_eq!(wrong_in(&live), "");
    let store = agent.stop();
    assert_eq!(wrong_in(&store.path), "");
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let session = Session::new();
    let job = Running::start(&mut session.command(&["cat"]));
    let config = "store = 'from_file'\nduration = '200ms'\n";
    fs::write(session.path("gpufl.toml"), config).unwrap();
    let agent = |flags: &[&str]| {
        let mut agent = session.gpufl(&["agent", "--config", "gpufl.toml"]);
        agent.args(["--pid", &job.pid().to_string()]).args(flags);
        // Another tool's variable, with the same prefix.
        agent.env("GPUFL_INJECT", "1");
        agent
    };
    let stores = || fs::read_dir(session.path("")).unwrap().count() - 1;
    let check = |command: &mut _, count, store| {
        let finished = run(command).succeeded();
        assert!(!finished.stderr.contains("http://"), "it listens unasked");
        assert!(fs::exists(session.path(store)).unwrap() && stores() == count);
    };
    check(
        agent(&["--store", "from_flag"]).env("GPUFL_STORE", "from_variable"),
        1,
        "from_flag",
    );
    check(
        agent(&[]).env("GPUFL_STORE", "from_variable"),
        2,
        "from_variable",
    );
    check(&mut agent(&[]), 3, "from_file");
}

#[test]
fn an_unknown_key_is_an_error_that_names_the_line() {
    let session = Session::new();
    fs::write(session.path("gpufl.toml"), "store = 'a'\n\nlisetn = 1\n").unwrap();
    let check = run(&mut session.gpufl(&["agent", "--config", "gpufl.toml", "--check"])).failed();
    assert_mentions(&check.stderr, &["gpufl.toml", "line 3", "lisetn"]);
}

#[test]
fn an_agent_for_a_control_group_installs_the_shim_for_jobs_to_come() {
    let session = Session::new();
    let cgroup = Cgroup::new("").expect("it needs version 2 of control groups, writable");
    let agent = Agent::of_cgroup(&session, &cgroup, &[]);
    assert!(fs::exists(session.path("shim/libgpufl_cupti_shim.so")).unwrap());
    agent.stop();
}

#[test]
fn a_host_label_names_the_host_in_every_row() {
    let (agent, _job, _session) =
        agent_after_five_launches(Session::new(), &["--label", "host=east7"]);
    assert_eq!(
        agent.stop().sql("SELECT DISTINCT host FROM kernels"),
        ["east7"]
    );
}
