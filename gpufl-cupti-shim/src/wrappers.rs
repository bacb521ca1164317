//! The CUPTI functions that the shim exports. Each steps aside, calls the real one, and takes note.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cupti_sys::Library;
use cupti_sys::activity::{BufferCompleted, BufferRequested, Timestamp};
use cupti_sys::callback::DOMAIN_RUNTIME;
use cupti_sys::cupti::{MULTIPLE_SUBSCRIBERS, NOT_INITIALIZED, SUCCESS};

use crate::guest::{self, Call, Guest, Setting, Subscription, live_handle, with_guest};
use crate::session::traced_graphs;
use crate::{clock, cupti, guard, loaded, process, worker};

/// Each body runs with `$real` bound to CUPTI's function. What the shim only passes on is an integer.
macro_rules! wrappers {
    ($real:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        #[allow(non_upper_case_globals)]
        mod functions {
            $(pub static $name: super::Function = super::Function::new(stringify!($name));)*
        }

        static WRAPPED: &[&Function] = &[$(&functions::$name),*];

        $(
            /// # Safety
            /// As for CUPTI's function of this name.
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                let Some(address) = guard::catch(|| functions::$name.real()).flatten() else {
                    return NOT_INITIALIZED;
                };
                // SAFETY: the address is that of the function with this name and signature. It gets
                // the guest's arguments, or later the same callbacks and copies of the same values.
                unsafe {
                    let $real = std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> u32>(address);
                    match guest::is_bypassed() || process::is_disowned() {
                        true => $real($($argument),*),
                        false => as_guest(|| $body),
                    }
                }
            }
        )*

        /// Has `dlsym` give the wrappers for each CUPTI that is loaded. XLA looks CUPTI's functions up on
        /// its own handle, which no preloaded library comes before. It also rebinds what is linked to CUPTI.
        pub fn intercept_lookups() {
            let addresses = [$($name as *const () as usize),*];
            let mut paths = loaded::paths();
            paths.retain(|path| loaded::file_name(path).starts_with("libcupti.so"));
            for library in paths.iter().filter_map(|path| Library::loaded(path)) {
                (WRAPPED.iter().zip(addresses)).for_each(|(it, wrapper)| _ = it.intercept(&library, wrapper));
                library.keep();
            }
            rebind_callers(&addresses);
        }
    };
}

wrappers! {
    real;
    fn cuptiSubscribe(handle: *mut usize, callback: usize, data: usize) {
        then(real(handle, callback, data), |guest| {
            subscribed(guest, *handle, true);
            guest.remember(Setting::Subscription, Arc::new(move || {
                let mut live = 0;
                then(real(&mut live, callback, data), |guest| {
                    guest.subscription.iter_mut().for_each(|it| it.live_handle = live);
                })
            }));
        })
    }
    fn cuptiSubscribe_v2(handle: *mut usize, callback: usize, data: usize, params: usize) {
        then(real(handle, callback, data, params), |guest| subscribed(guest, *handle, false))
    }
    fn cuptiUnsubscribe(handle: usize) {
        then(real(live_handle(handle)), Guest::note_unsubscribed)
    }
    fn cuptiEnableCallback(on: u32, handle: usize, domain: u32, id: u32) {
        set(Setting::Callbacks(Some(domain), Some(id)), move || real(on, live_handle(handle), domain, id))
    }
    fn cuptiEnableDomain(on: u32, handle: usize, domain: u32) {
        let result = set(Setting::Callbacks(Some(domain), None), move || real(on, live_handle(handle), domain));
        then(result, |guest| if domain == DOMAIN_RUNTIME { guest.follows_runtime = on != 0 })
    }
    fn cuptiEnableAllDomains(on: u32, handle: usize) {
        let result = set(Setting::Callbacks(None, None), move || real(on, live_handle(handle)));
        then(result, |guest| guest.follows_runtime = on != 0)
    }
    fn cuptiActivityRegisterTimestampCallback(timestamp: Option<Timestamp>) {
        set(Setting::Timestamp, move || real(timestamp))
    }
    fn cuptiActivityRegisterCallbacks(requested: Option<BufferRequested>, completed: Option<BufferCompleted>) {
        then(set(Setting::Buffers, move || real(requested, completed)), |it| it.buffer_owner = completed)
    }
    fn cuptiActivitySetAttribute(attribute: u32, size: *mut usize, value: *mut u8) {
        then(real(attribute, size, value), |guest| {
            // Every attribute's value fits in a word.
            let (mut word, size) = (0u64, (*size).min(size_of::<u64>()));
            value.copy_to((&raw mut word).cast(), size);
            guest.remember(Setting::Attribute(attribute), Arc::new(move || {
                let (mut word, mut size) = (word, size);
                real(attribute, &mut size, (&raw mut word).cast())
            }));
        })
    }
    fn cuptiSetThreadIdType(kind: u32) {
        set(Setting::ThreadIds, move || real(kind))
    }
    fn cuptiActivityFlushPeriod(period: u32) {
        set(Setting::FlushPeriod, move || real(period))
    }
    fn cuptiActivityEnable(kind: u32) {
        then(real(kind), |guest| guest.note_kind(kind, true))
    }
    fn cuptiActivityDisable(kind: u32) {
        then(real(kind), |guest| guest.note_kind(kind, false))
    }
    fn cuptiActivityFlushAll(flags: u32) {
        real(flags)
    }
    fn cuptiFinalize() {
        match traced_graphs::are_at_risk() {
            true => stop_guest(),
            false => then(real(), Guest::note_finalized),
        }
    }
}

/// Points the calls that the loader has already bound to CUPTI at the `wrappers`. A shim that is not
/// preloaded comes after PyTorch, whose profiler would otherwise go around them.
fn rebind_callers(wrappers: &[usize]) {
    let mut pairs = Vec::new();
    for (function, &wrapper) in WRAPPED.iter().zip(wrappers) {
        let real = [&function.programs, &function.ours].map(|slot| slot.load(SeqCst));
        pairs.extend(
            real.into_iter()
                .filter(|&it| it != 0)
                .map(|it| (it, wrapper)),
        );
    }
    if !pairs.is_empty() {
        loaded::redirect_everywhere("libcupti", &pairs);
    }
}

/// Makes one of the guest's calls, with CUPTI as the guest left it. It fails if the shim cannot leave.
fn as_guest(call: impl FnOnce() -> u32) -> u32 {
    // The count comes first, so that the shim's thread cannot start again in between.
    with_guest(|guest| guest.calls += 1);
    let result = guest::bypass(|| worker::step_aside().then(call)).flatten();
    with_guest(|guest| {
        guest.calls -= 1;
        guest.last_call_ns = Some(clock::monotonic());
    });
    result.unwrap_or(MULTIPLE_SUBSCRIBERS)
}

/// Ends the guest's tracing in place of its `cuptiFinalize`, which would break a graph that the shim traced.
fn stop_guest() -> u32 {
    let (kinds, handle) = with_guest(|guest| {
        let handle = guest.subscription.as_ref().map(|it| it.live_handle);
        (guest.kinds.clone(), handle)
    });
    // SAFETY: the kinds and the subscription are the guest's, and this thread bypasses.
    unsafe {
        kinds
            .iter()
            .for_each(|&kind| _ = cuptiActivityDisable(kind));
        handle.map(|handle| cuptiUnsubscribe(handle));
    }
    traced_graphs::note_unknown();
    then(SUCCESS, Guest::note_finalized)
}

fn then(result: u32, on_success: impl FnOnce(&mut Guest)) -> u32 {
    if result == SUCCESS {
        with_guest(on_success);
    }
    result
}

fn set(setting: Setting, call: impl Fn() -> u32 + Send + Sync + 'static) -> u32 {
    then(call(), |guest| guest.remember(setting, Arc::new(call)))
}

fn subscribed(guest: &mut Guest, handle: usize, can_be_made_again: bool) {
    // SAFETY: it is called once for each time that the subscription is made, by a thread that bypasses.
    let unsubscribe: Call = Arc::new(move || unsafe { cuptiUnsubscribe(live_handle(handle)) });
    guest.subscription = Some(Subscription {
        handle,
        live_handle: handle,
        unsubscribe: can_be_made_again.then_some(unsubscribe),
    });
}

/// One of CUPTI's functions that has a wrapper.
struct Function {
    name: &'static str,
    /// Its address in the program's own CUPTI, once that is known.
    programs: AtomicUsize,
    /// Its address in the CUPTI that the shim loaded, once `dlsym` gives the wrapper there.
    ours: AtomicUsize,
}

impl Function {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            programs: AtomicUsize::new(0),
            ours: AtomicUsize::new(0),
        }
    }

    /// The function that the caller would have reached without the shim.
    ///
    /// `RTLD_NEXT` would miss it: Python loads its extensions, and so their CUPTI, with `RTLD_LOCAL`.
    /// The program's own CUPTI comes before one that the shim loaded.
    fn real(&self) -> Option<usize> {
        let known = |slot: &AtomicUsize| Some(slot.load(SeqCst)).filter(|&address| address != 0);
        if known(&self.programs).is_none() {
            for library in loaded::paths()
                .iter()
                .filter_map(|path| Library::loaded(path))
            {
                if self.find_in(&library).is_some() {
                    library.keep();
                }
            }
        }
        known(&self.programs).or(known(&self.ours))
    }

    /// Takes note of the real function, if the library gives it and it is the first of its sort.
    fn find_in(&self, library: &Library) -> Option<usize> {
        let address = library.symbol(self.name)?.as_ptr() as usize;
        let ours = cupti::client().filter(|client| client.is_ours);
        let slot = match loaded::base_of(address) {
            base if base == loaded::base_of(subscribed as *const () as usize) => return None,
            base if base == ours.and_then(|it| loaded::base_of(it.api.get_version as usize)) => {
                &self.ours
            }
            _ => &self.programs,
        };
        let _ = slot.compare_exchange(0, address, SeqCst, SeqCst);
        (slot.load(SeqCst) == address).then_some(address)
    }

    fn intercept(&self, library: &Library, wrapper: usize) -> Option<()> {
        loaded::redirect_symbol(self.name, self.find_in(library)?, wrapper)
    }
}
