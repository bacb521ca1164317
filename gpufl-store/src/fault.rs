//! A hook before each change to the file system, at which tests look at the store or fail the step.

#[cfg(not(test))]
#[inline]
pub(crate) fn step() -> std::io::Result<()> {
    Ok(())
}

#[cfg(test)]
pub(crate) use hook::{step, with_hook};

#[cfg(test)]
mod hook {
    use std::cell::Cell;
    use std::io;

    type Hook = Box<dyn FnMut() -> io::Result<()>>;

    thread_local!(static HOOK: Cell<Option<Hook>> = const { Cell::new(None) });

    /// The hook is off while it runs, so that it can use a store itself.
    pub(crate) fn step() -> io::Result<()> {
        let Some(mut hook) = HOOK.take() else {
            return Ok(());
        };
        let result = hook();
        HOOK.set(Some(hook));
        result
    }

    pub(crate) fn with_hook<T>(
        hook: impl FnMut() -> io::Result<()> + 'static,
        work: impl FnOnce() -> T,
    ) -> T {
        HOOK.set(Some(Box::new(hook)));
        let result = work();
        HOOK.set(None);
        result
    }
}
