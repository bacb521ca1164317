//! Where the tracer stands with CUPTI.

use super::window_run::WindowRun;
use crate::clock;
use crate::governor::{Measurement, WindowPlan};
use crate::session::{EXACT_FLUSH_NS, Session};

/// Its times are by the monotonic clock.
pub enum State {
    /// Out of CUPTI. A session that is wanted may begin at this time.
    Off {
        retry_ns: u64,
    },
    /// An exact session has subscribed, and is to make records from this time.
    Starting(Session, u64),
    /// It traces every call. The governor last looked at this time.
    Exact(Session, u64),
    /// Out of CUPTI, until the next window.
    Resting(WindowPlan),
    Window(WindowRun),
    Leaving(Leaving),
    /// CUPTI has shut itself down, and any call would start it again.
    Broken,
}

pub const OFF: State = State::Off { retry_ns: 0 };

/// A session that waits for a safe moment to end.
pub struct Leaving {
    pub session: Session,
    pub cause: Cause,
    pub since_ns: u64,
    pub due_ns: u64,
}

impl Leaving {
    /// Whether it is an exact session that need not end after all, now that tracing is wanted.
    pub fn is_wanted_again(&self, budget: Option<f64>) -> bool {
        self.session.window().is_none()
            && (matches!(self.cause, Cause::Unwanted) || budget.is_none())
    }

    pub fn stay(mut self) -> State {
        self.session.stay();
        match self.session.has_activity() {
            true => State::Exact(self.session, clock::monotonic()),
            false => State::Starting(self.session, 0),
        }
    }
}

pub enum Cause {
    /// This kind of session is no longer wanted.
    Unwanted,
    OverBudget,
    WindowIsOver(Measurement),
}

impl State {
    pub fn session(&self) -> Option<&Session> {
        match self {
            Self::Starting(session, _) | Self::Exact(session, _) => Some(session),
            Self::Window(WindowRun { session, .. }) | Self::Leaving(Leaving { session, .. }) => {
                Some(session)
            }
            Self::Off { .. } | Self::Resting(_) | Self::Broken => None,
        }
    }

    pub fn into_session(self) -> Option<Session> {
        match self {
            Self::Starting(session, _) | Self::Exact(session, _) => Some(session),
            Self::Window(WindowRun { session, .. }) | Self::Leaving(Leaving { session, .. }) => {
                Some(session)
            }
            Self::Off { .. } | Self::Resting(_) | Self::Broken => None,
        }
    }

    pub fn leaving(session: Session, cause: Cause) -> Self {
        let since_ns = clock::monotonic();
        Self::Leaving(Leaving {
            session,
            cause,
            since_ns,
            due_ns: since_ns,
        })
    }

    /// How long until its next step is due.
    pub fn rest_ns(&self) -> u64 {
        match *self {
            Self::Resting(ref plan) => plan.at_ns.saturating_sub(clock::wall()),
            Self::Starting(_, due_ns)
            | Self::Window(WindowRun { due_ns, .. })
            | Self::Leaving(Leaving { due_ns, .. }) => due_ns.saturating_sub(clock::monotonic()),
            Self::Exact(..) => EXACT_FLUSH_NS,
            Self::Off { .. } | Self::Broken => u64::MAX,
        }
    }
}
