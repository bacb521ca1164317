//! Some probes of one file, and their attachment.

use std::io;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;

use foldhash::HashMap;
use gpufl_stacks::{FileId, ObjectFile};

use crate::probes::{Attachment, Plan, Programs, Scope};
use crate::shim::ControlAddress;
use crate::track::obstacle::Obstacle;
use crate::{descriptors, watchdog};

/// For each file. Further calls are made later.
const MAX_WAITING: usize = 64;

/// The calls to attach that nobody waits for. Those for one file take turns, since a fork anywhere on the host
/// waits for all that have reached the kernel.
#[derive(Default)]
pub struct Background(HashMap<FileId, Arc<Mutex<()>>>);

impl Background {
    fn run(&mut self, file: FileId, attach: impl FnOnce() + Send + 'static) {
        self.0.retain(|_, turns| Arc::strong_count(turns) > 1);
        let turns = self.0.entry(file).or_default().clone();
        if Arc::strong_count(&turns) <= MAX_WAITING {
            let _ = thread::Builder::new().name("attach".into()).spawn(move || {
                let _turn = turns.lock();
                descriptors::has_room_for_probes().then(attach);
            });
        }
    }
}

pub struct Target {
    pub object: Arc<ObjectFile>,
    pub plan: Plan,
    pub control: Option<ControlAddress>,
    /// Whether it is not to be tried again.
    pub failed: bool,
    attachment: Option<Attachment>,
    /// The outcome of a call to attach that has not returned.
    pending: Option<mpsc::Receiver<(Attachment, io::Result<()>)>>,
}

impl Target {
    pub fn new(object: Arc<ObjectFile>, plan: Plan) -> Self {
        Self {
            object,
            plan,
            control: None,
            failed: false,
            attachment: None,
            pending: None,
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.plan.purpose == other.plan.purpose && self.object.is_same_file(&other.object)
    }

    pub fn is_attached(&self) -> bool {
        self.attachment.is_some()
    }

    pub fn detach(&mut self) {
        (self.attachment, self.pending) = (None, None);
    }

    /// Attaches in every process that maps the file.
    pub fn attach_everywhere(&mut self, programs: &Programs) -> io::Result<()> {
        if self.attachment.is_none() && !self.failed {
            let mut attachment = Attachment::default();
            let result = programs.attach(&mut attachment, &self.object, None, &self.plan);
            self.failed = result.is_err();
            result?;
            self.attachment = Some(attachment);
        }
        Ok(())
    }

    /// Attaches in one process. The kernel locks the memory of every process that maps the file, and one that
    /// is starting CUDA keeps its lock for long. With a `Background`, this does not wait.
    pub fn attach(
        &mut self,
        programs: &Arc<Programs>,
        scope: Scope,
        background: Option<&mut Background>,
    ) -> io::Result<Option<Obstacle>> {
        let is_current = |attachment: &Attachment| attachment.scope() == Some(scope);
        if self.failed || self.attachment.as_ref().is_some_and(is_current) {
            return Ok(None);
        }
        let pending = match self.pending.take() {
            Some(pending) => pending,
            None if !descriptors::has_room_for_probes() => return Ok(Some(Obstacle::FileLimit)),
            None => self.start(programs.clone(), scope, background),
        };
        match pending.try_recv() {
            // If the thread has exited, another soon takes its place.
            Ok((_, Err(error))) if error.raw_os_error() != Some(libc::ESRCH) => {
                self.failed = true;
                Err(error)
            }
            Ok((attachment, _)) => {
                self.attachment = Some(attachment);
                Ok(None)
            }
            Err(error) => {
                self.pending = (error == TryRecvError::Empty).then_some(pending);
                Ok(Some(Obstacle::Stuck))
            }
        }
    }

    fn start(
        &mut self,
        programs: Arc<Programs>,
        scope: Scope,
        background: Option<&mut Background>,
    ) -> mpsc::Receiver<(Attachment, io::Result<()>)> {
        let (done, pending) = mpsc::channel();
        let mut attachment = self.attachment.take().unwrap_or_default();
        let (object, plan) = (self.object.clone(), self.plan.clone());
        let attach = move || {
            let result = programs.attach(&mut attachment, &object, Some(scope), &plan);
            drop(done.send((attachment, result)));
        };
        match background {
            Some(background) => background.run(self.object.id(), attach),
            None => _ = watchdog::run(scope.pid, attach),
        }
        pending
    }
}
