//! A kernel that waits to be joined to the library call that launched it.

use std::cell::Cell;
use std::rc::Rc;

use gpufl_store::{Device, Stack};

use super::catalog::KernelName;
use super::launches::Site;
use super::operation::Operation;

pub struct Kernel {
    /// With the stack that the kernel is stored with.
    pub site: Site,
    pub span: (u64, u64),
    pub correlation: u32,
    pub name: Rc<KernelName>,
    pub device: Rc<Device>,
}

impl Kernel {
    pub fn new(
        operation: &Operation,
        name: &Rc<KernelName>,
        span: (u64, u64),
        (site, stack): (&Site, &Stack),
    ) -> Self {
        Self {
            site: Site {
                stack: stack.clone(),
                ..site.clone()
            },
            span,
            correlation: operation.execution().correlation,
            name: name.clone(),
            device: operation.device.clone(),
        }
    }
}

/// The launch or graph node whose kernel carries a call's bytes or FLOPs, so that they count once.
#[derive(Debug, Default)]
pub struct Carrier(Cell<Option<u64>>);

impl Carrier {
    /// Whether it is `id`. The first to ask becomes it.
    pub fn claim(&self, id: u64) -> bool {
        self.0.update(|carrier| carrier.or(Some(id)));
        self.0.get() == Some(id)
    }

    pub fn is_free(&self) -> bool {
        self.0.get().is_none()
    }
}
