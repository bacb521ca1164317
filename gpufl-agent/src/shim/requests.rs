//! Talks to each shim on a thread of its own. Access to `/proc/PID/mem` blocks for as long as the
//! job is stuck with its memory locked, and that must hold up neither the caller nor other jobs.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::control::ControlAddress;

#[derive(Default)]
pub struct Requests {
    running: Vec<(ControlAddress, JoinHandle<()>)>,
}

impl Requests {
    /// Runs `request` for each shim that has finished its last one, and waits at most `timeout`.
    pub fn send(
        &mut self,
        shims: Vec<ControlAddress>,
        timeout: Duration,
        request: impl Fn(ControlAddress) + Clone + Send + 'static,
    ) {
        self.running.retain(|(_, thread)| !thread.is_finished());
        // Nothing is sent. The channel closes when the last thread drops its end.
        let (unfinished, all_finished) = mpsc::channel::<()>();
        for shim in shims {
            if self.running.iter().any(|(busy, _)| *busy == shim) {
                continue;
            }
            let (request, unfinished) = (request.clone(), unfinished.clone());
            let run = move || {
                request(shim);
                drop(unfinished);
            };
            match thread::Builder::new().name("request".into()).spawn(run) {
                Ok(thread) => self.running.push((shim, thread)),
                Err(error) => tracing::warn!("cannot reach process {}: {error}", shim.pid),
            }
        }
        drop(unfinished);
        let _ = all_finished.recv_timeout(timeout);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;

    #[test]
    fn a_stuck_job_holds_up_nobody_and_is_not_asked_again() {
        let shims = |pids: [u32; 2]| pids.map(|pid| ControlAddress { pid, address: 0 }).into();
        let memory = Arc::new(Mutex::new(()));
        let stuck = memory.lock().unwrap();
        let (answer, answers) = mpsc::channel();
        let locked = memory.clone();
        let request = move |shim: ControlAddress| {
            let _guard = (shim.pid == 1).then(|| locked.lock());
            answer.send(shim.pid).unwrap();
        };
        let mut requests = Requests::default();
        requests.send(shims([1, 2]), Duration::ZERO, request.clone());
        assert_eq!(answers.recv(), Ok(2));
        requests.send(shims([1, 3]), Duration::from_secs(60), request);
        assert_eq!(answers.try_recv(), Ok(3));
        drop(stuck);
        assert_eq!(Vec::from_iter(answers), [1]);
    }
}
