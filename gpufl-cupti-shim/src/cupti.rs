//! Loads CUPTI, and asks it what needs no session.

pub mod search;

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{OnceLock, PoisonError, RwLock};

use cupti_sys::Library;
use cupti_sys::cupti::{Cupti, SUCCESS, Version};

use crate::{clock, driver, loaded, process, sanitizer};
use search::Environment;

/// The CUPTI that the shim uses. It is never unloaded.
pub struct Client {
    pub api: Cupti,
    pub version: Version,
    /// What it was loaded by.
    pub path: PathBuf,
    /// The path and the version, for people.
    pub title: String,
    /// Whether the program may be of CUDA 13, whose `cudaDeviceSynchronize` this CUPTI does not report.
    pub may_miss_waits: bool,
    /// Whether the shim brought it into the process.
    pub is_ours: bool,
}

static CLIENT: OnceLock<Client> = OnceLock::new();

pub fn client() -> Option<&'static Client> {
    CLIENT.get()
}

/// CUPTI's API version, or zero.
pub fn version() -> u32 {
    client().map_or(0, |client| client.version.0)
}

/// Finds and loads CUPTI, or says why not and what to do.
pub fn load(environment: &Environment) -> Result<&'static Client, String> {
    if let Some(client) = client() {
        return Ok(client);
    }
    let driver_major = driver::version().map(|version| version / 1000);
    let plan = search::plan(environment, &loaded::paths(), driver_major);
    let mut refusal = None;
    for path in &plan.candidates {
        match open(path, driver_major) {
            Ok(client) => return Ok(CLIENT.get_or_init(|| client)),
            Err(reason) => {
                process::debug(format_args!("not using {}: {reason}", path.display()));
                // A bare name is only a guess that the loader may know it.
                if refusal.is_none() && (plan.is_binding || path.is_absolute()) {
                    refusal = Some(format!("cannot use {}: {reason}", path.display()));
                }
            }
        }
    }
    let cause = refusal.unwrap_or_else(|| {
        "libcupti.so is not in the process, its Python environment or the CUDA toolkit".into()
    });
    Err(format!("{cause}. {}", install_advice(driver_major)))
}

pub fn install_advice(driver_major: Option<u32>) -> String {
    let (major, package) = match driver_major {
        Some(..=12) => (12, "nvidia-cuda-cupti-cu12"),
        _ => (13, "nvidia-cuda-cupti"),
    };
    format!(
        "Run `pip install --upgrade {package}` in the program's environment, or set \
         GPUFL_CUPTI_PATH to a libcupti.so.{major} that suits the driver and the GPU"
    )
}

fn open(path: &Path, driver_major: Option<u32>) -> Result<Client, String> {
    let too_new = |major| {
        let driver = driver_major.filter(|&driver| major > driver)?;
        Some(format!(
            "it is for CUDA {major}, and the driver supports only CUDA {driver}"
        ))
    };
    let is_ours = Library::loaded(path).is_none();
    if is_ours && let Some(reason) = search::major_in_name(path).and_then(too_new) {
        return Err(reason);
    }
    // SAFETY: the file is CUPTI by its name or by the user's word. The table is dropped with the
    // library on every failure, and on success the library is kept.
    let (library, api) = unsafe {
        let library = Library::load(path)?;
        let api = Cupti::resolve(&library).map_err(|symbol| format!("it has no {symbol}"))?;
        (library, api)
    };
    sanitizer::exempt(&library);
    let mut version = Version(0);
    // SAFETY: the output is writable.
    let result = unsafe { (api.get_version)(&mut version.0) };
    if result != SUCCESS {
        return Err(format!("cuptiGetVersion gave {}", api.describe(result)));
    }
    if version < Version::V12_0 {
        return Err(format!("it is older than CUDA 12 ({version})"));
    }
    if let Some(reason) = too_new(version.major()) {
        return Err(format!("{reason} ({version})"));
    }
    library.keep();
    Ok(Client {
        api,
        version,
        path: path.into(),
        title: format!("{} ({version})", full_path(path).display()),
        may_miss_waits: version.major() < 13
            && driver_major >= Some(13)
            && search::runtime_major(&loaded::paths()) != Some(12),
        is_ours,
    })
}

/// Where the loader found a bare name.
fn full_path(path: &Path) -> PathBuf {
    let mut loaded = loaded::paths().into_iter();
    let found = loaded.find(|loaded| loaded.ends_with(path));
    found.unwrap_or_else(|| path.into())
}

/// Whether a session is making records. Any call to CUPTI outside one would start it again.
static IS_ATTACHED: RwLock<bool> = RwLock::new(false);

/// It waits for the calls of [`stream_id`] that are under way.
pub fn set_attached(is_attached: bool) {
    *IS_ATTACHED.write().unwrap_or_else(PoisonError::into_inner) = is_attached;
}

pub fn is_attached() -> bool {
    IS_ATTACHED.try_read().is_ok_and(|is_attached| *is_attached)
}

/// The id under which records name a stream, while tracing.
///
/// # Safety
/// `stream` must be null or a live stream.
pub unsafe fn stream_id(stream: *mut c_void) -> Option<u32> {
    let is_attached = IS_ATTACHED.try_read().ok()?;
    let client = client().filter(|_| *is_attached && !process::is_disowned())?;
    let mut id = 0;
    // SAFETY: by the caller's promise. A null context means the stream's own.
    (unsafe { client.api.get_stream_id?(null_mut(), stream, 0, &mut id) } == SUCCESS).then_some(id)
}

impl Client {
    /// Makes CUPTI's times those of the batch clock, and says whether they are.
    ///
    /// A timestamp callback has given zero times from CUDA 12.6 to 13.0. So up to there it is used
    /// only when the clocks differ, as they do once `torch.profiler` has switched CUPTI to the TSC.
    pub fn align_clock(&self) -> bool {
        let (earliest, mut time) = (clock::now() - clock::MILLISECOND, 0);
        // SAFETY: `time` is writable.
        let is_known = unsafe { (self.api.get_timestamp)(&mut time) } == SUCCESS;
        let agrees = !is_known || (earliest..clock::now() + clock::MILLISECOND).contains(&time);
        if agrees && self.version < Version::V13_1 {
            return true;
        }
        // SAFETY: the callback stays mapped.
        let registered =
            (self.api.register_timestamp).map(|register| unsafe { register(clock::now) });
        agrees || registered == Some(SUCCESS)
    }

    /// The id under which records name a graph node, or zero.
    ///
    /// # Safety
    /// `node` must be null or a live node.
    pub unsafe fn node_id(&self, node: *mut c_void) -> u64 {
        let mut id = 0;
        // SAFETY: by the caller's promise.
        if node.is_null() || unsafe { (self.api.get_node_id)(node, &mut id) } != SUCCESS {
            return 0;
        }
        id
    }
}
