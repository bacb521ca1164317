//! `agent` and `record` with a back end. `gpufl-sinks` tests the protocols and their faults.

use nix::sys::signal::Signal;

use crate::agent::SERVED;
use crate::launches::step_stacks;
use crate::support::{Agent, Recording, Running, Session, program, session, totals, wait_until};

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

    fn stop(self) -> Recording {
        self.process.signal(Signal::SIGTERM);
        Recording::take(&self.store, self.process.wait().succeeded())
    }
}

#[test]
fn an_agent_sends_while_it_runs_and_the_rest_as_it_stops() {
    let session = session!().with_installed_shim();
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
}

#[test]
fn record_has_sent_everything_when_it_ends() {
    let session = session!();
    let collector = Collector::start(&session);
    let job = [&program("launches.c"), "simple", "5"];
    let own = session.record_with(&["--arrow-flight", &collector.url], &job);

    let fleet = collector.stop();
    let expected = step_stacks("main;simple", 5, |_| 1);
    assert_eq!(fleet.profile("launches"), expected);
    assert_eq!(fleet.profile("gpu-time"), own.profile("gpu-time"));
}
