//! Tells an interpreter's version and layout from its symbols. The agent reads those from files, and
//! the shim asks the loader.

use super::{Layout, Unsupported, Version, layouts};

const FINAL_RELEASE: u8 = 0xf;

/// The symbols of one interpreter.
pub trait Symbols {
    /// Where the process has a symbol, if the interpreter defines it.
    fn address(&self, name: &str) -> Option<u64>;
    /// The first bytes of a variable that never change. No more are asked for than it has.
    fn constant(&self, name: &str, bytes: &mut [u8]) -> Option<()>;
}

/// The interpreter's version, and where it keeps things.
pub fn describe(symbols: &impl Symbols) -> Result<(Version, Layout), Unsupported> {
    let version = version(symbols)?;
    let address = |name| symbols.address(name).ok_or(Unsupported::Unreadable(name));
    let mut layout = match version.minor {
        10..=12 => {
            let markers = ["_Py_NegativeRefcount", "_Py_ForgetReference"];
            if markers.iter().any(|name| address(name).is_ok()) {
                return Err(Unsupported::DebugBuild(version));
            }
            layouts::from_table(version)?
        }
        _ => {
            address("_PyRuntime")?;
            layouts::from_debug_offsets(version, |bytes| symbols.constant("_PyRuntime", bytes))?
        }
    };
    layout.interpreters_address = layout
        .interpreters_address
        .wrapping_add(address("_PyRuntime")?);
    layout.code_type_address = address("PyCode_Type")?;
    Ok((version, layout))
}

fn version(symbols: &impl Symbols) -> Result<Version, Unsupported> {
    let has = |name| symbols.address(name).is_some();
    let three = |minor| Version {
        major: 3,
        minor,
        micro: 0,
    };
    if !has("Py_Version") {
        // `Py_Version` came late in 3.11. Before it, the stable ABI's additions tell the version.
        return if has("PyType_GetName") {
            Err(Unsupported::PreRelease(three(11)))
        } else if has("PyErr_SetInterruptEx") {
            Ok(three(10))
        } else {
            Err(Unsupported::TooOld)
        };
    }
    let mut bytes = [0; 4];
    (symbols.constant("Py_Version", &mut bytes)).ok_or(Unsupported::Unreadable("Py_Version"))?;
    let [release, micro, minor, major] = bytes;
    let version = Version {
        major,
        minor,
        micro,
    };
    if major != 3 || !(11..=15).contains(&minor) {
        Err(Unsupported::Version(version))
    } else if release >> 4 != FINAL_RELEASE {
        Err(Unsupported::PreRelease(version))
    } else {
        Ok(version)
    }
}
