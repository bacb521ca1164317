//! `agent` and `record` with a back end. `gpufl-sinks` tests the protocols and their faults.

use nix::sys::signal::Signal;

use crate::agent::SERVED;
use crate::launches::step_stacks;
use crate::support::{Agent, Recording, Running, Session, program, run, totals, wait_until};

struct Collector {
    process: Running,
    store: String,
    url: String,
}

impl Collector {
    fn start(session: &Session) -> Self {
        let store = session.path("fleet");
        let words = ["collect", "--listen", "0", "--store", &store];
        let mut process = Running::start(&mut session.gpufl(&words));
        let address = |said: String| {
            let line = said.split_once("Listening on ")?.1.split_once('\n')?.0;
            Some(line.to_owned())
        };
        process.wait_for_stderr("Listening on");
        wait_until("the line ends", || address(process.stderr()).is_some());
        let url = format!("grpc://{}", address(process.stderr()).unwrap());
        Self {
            process,
            store,
            url,
        }
    }

    /// Whether a request has reached it that it has not read.
    fn has_unread_request(&self) -> bool {
        let port: u16 = self.url.rsplit(':').next().unwrap().parse().unwrap();
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets.lines().any(|socket| {
            let fields = Vec::from_iter(socket.split_whitespace());
            // Less than this may be HTTP/2's own traffic.
            let holds_rows = |bytes| u32::from_str_radix(bytes, 16).unwrap() > 256;
            fields[1].ends_with(&format!(":{port:04X}")) && holds_rows(&fields[4][9..])
        })
    }

    fn stop(self) -> Recording {
        self.process.signal(Signal::SIGTERM);
        Recording::take(&self.store, self.process.wait().succeeded())
    }
}

#[test]
fn an_agent_sends_while_it_runs_and_the_rest_as_it_stops() {
    let session = Session::new().with_installed_shim();
    let collector = Collector::start(&session);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let often = "--sink-option=arrow_flight.interval=1s";
    let agent = Agent::of(&session, &job, &["--arrow-flight", &collector.url, often]);
    agent.wait_for(1, "traced");

    job.ask("early 1000");
    wait_until("the kernels are sent", || {
        agent.metric("sink_sent_rows_total") >= 1000.0
    });
    assert_eq!(agent.metric("sink_up"), 1.0);
    job.ask("late 20");
    let (own, fleet) = (agent.stop(), collector.stop());

    let expected = totals([
        (format!("{SERVED};early"), 1000),
        (format!("{SERVED};late"), 20),
    ]);
    assert_eq!(fleet.profile("launches"), expected);
    assert_eq!(fleet.profile("gpu-time"), own.profile("gpu-time"));
    let by_line = "SELECT source_function, sum(value) FROM aggregates WHERE profile_type = 'launches' GROUP BY 1";
    assert_eq!(fleet.sql_totals(by_line), totals([("launch_named", 1020)]));
}

#[test]
fn an_agent_that_is_killed_in_mid_send_leaves_the_rest_to_the_next() {
    let session = Session::new().with_installed_shim();
    let (collector, store) = (Collector::start(&session), session.path("store"));
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let often = "--sink-option=arrow_flight.interval=1s";
    let start = |job: &Running| {
        let flags = ["--arrow-flight", &collector.url, often];
        let agent = Agent::adopt(Agent::spawn(&session, &store, &[job], &flags), &store);
        agent.wait_for(1, "traced");
        agent
    };
    let first = start(&job);
    job.ask("sent 1000");
    wait_until("the kernels are sent", || {
        first.metric("sink_sent_rows_total") >= 1000.0
    });

    collector.process.signal(Signal::SIGSTOP);
    job.ask("unanswered 500");
    let export = ["export", &store, "--format=folded", "--type=launches"];
    wait_until("they are stored, and a request is under way", || {
        let stored = run(&mut session.gpufl(&export)).stdout;
        stored.contains(";unanswered 500\n") && collector.has_unread_request()
    });
    first.crash();
    collector.process.signal(Signal::SIGCONT);

    let second = start(&job);
    job.ask("after 20");
    let (own, fleet) = (second.stop(), collector.stop());
    let counts = [("sent", 1000), ("unanswered", 500), ("after", 20)];
    let expected = totals(counts.map(|(name, count)| (format!("{SERVED};{name}"), count)));
    assert_eq!(fleet.profile("launches"), expected);
    assert_eq!(fleet.profile("gpu-time"), own.profile("gpu-time"));
}

#[test]
fn record_has_sent_everything_when_it_ends() {
    let session = Session::new();
    let collector = Collector::start(&session);
    let job = [&program("launches.c"), "simple", "5"];
    let own = session.record_with(&["--arrow-flight", &collector.url], &job);

    let fleet = collector.stop();
    let expected = step_stacks("main;simple", 5, |_| 1);
    assert_eq!(fleet.profile("launches"), expected);
    assert_eq!(fleet.profile("gpu-time"), own.profile("gpu-time"));
}
