//! Recognises an interpreter from its files alone, so the process need not be running.

use std::path::Path;
use std::sync::Arc;

use super::trampoline::Trampolines;
use super::{Interpreter, Unsupported, Version, layout};
use crate::{AddressSpace, ObjectFile, Symbol};

const MAX_CANDIDATES: usize = 16;
const FINAL_RELEASE: u8 = 0xf;

/// Whether mapping the file at `path` can change what [`detect`] finds. It is true of `libpython`,
/// and of any program, since a program of any name may have the interpreter linked in.
pub fn may_hold_interpreter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_library = name.ends_with(".so") || name.contains(".so.");
    name.starts_with("libpython")
        || !(is_library || name.starts_with('[') || name.starts_with("memfd:"))
}

/// The interpreter that the process had mapped at `time`, if any.
pub fn detect(space: &AddressSpace, time: u64) -> Result<Option<Interpreter>, Unsupported> {
    let mut mappings: Vec<_> = space
        .mappings(time)
        .filter_map(|mapping| Some((mapping.module.as_ref()?, mapping)))
        .filter(|(module, _)| may_hold_interpreter(module.path()))
        .collect();
    // The loader looks in the program first. A static Python may also load an unused libpython.
    mappings.sort_by_key(|(module, _)| module.name().starts_with("libpython"));
    mappings.dedup_by_key(|(module, _)| Arc::as_ptr(module));

    let mut program = None;
    for (_, mapping) in mappings.into_iter().take(MAX_CANDIDATES) {
        let Some(file) = space.open(mapping) else {
            continue;
        };
        let Some(bias) = file.load_bias(mapping.start, mapping.offset) else {
            continue;
        };
        let image = Image { file, bias };
        if image.file.symbol("Py_GetVersion").is_some() {
            return describe(&image, program.as_ref()).map(Some);
        }
        program.get_or_insert(image);
    }
    Ok(None)
}

struct Image {
    file: Arc<ObjectFile>,
    bias: u64,
}

impl Image {
    fn address(&self, symbol: &Symbol) -> u64 {
        symbol.address.wrapping_add(self.bias)
    }
}

fn describe(image: &Image, program: Option<&Image>) -> Result<Interpreter, Unsupported> {
    let file = &image.file;
    let version = version(file)?;
    let symbol = |name| file.symbol(name).ok_or(Unsupported::Unreadable(name));
    // A program that links to libpython gets its own copy of each variable that it names, and the
    // library then uses that copy too.
    let address = |name| {
        let copy =
            program.and_then(|program| Some(program.address(&program.file.dynamic_symbol(name)?)));
        copy.map_or_else(|| Ok(image.address(&symbol(name)?)), Ok)
    };

    let mut layout = match version.minor {
        10..=12 => {
            let markers = ["_Py_NegativeRefcount", "_Py_ForgetReference"];
            if markers.iter().any(|name| file.symbol(name).is_some()) {
                return Err(Unsupported::DebugBuild(version));
            }
            layout::from_table(version)?
        }
        _ => layout::from_debug_offsets(version, file, &symbol("_PyRuntime")?)?,
    };
    layout.interpreters_address = layout
        .interpreters_address
        .wrapping_add(address("_PyRuntime")?);
    layout.code_type_address = address("PyCode_Type")?;

    let evaluation_loop = file
        .symbol("_PyEval_EvalFrameDefault")
        .and_then(|symbol| Some(symbol.offset?..symbol.offset?.checked_add(symbol.size)?));
    Ok(Interpreter {
        version,
        layout,
        bias: image.bias,
        file: file.id(),
        evaluation_loop: evaluation_loop.unwrap_or_default(),
        trampolines: Trampolines::find(version, file),
    })
}

fn version(file: &ObjectFile) -> Result<Version, Unsupported> {
    let three = |minor| Version {
        major: 3,
        minor,
        micro: 0,
    };
    let Some(symbol) = file.symbol("Py_Version") else {
        // `Py_Version` came late in 3.11. Before it, the stable ABI's additions tell the version.
        return if file.symbol("PyType_GetName").is_some() {
            Err(Unsupported::PreRelease(three(11)))
        } else if file.symbol("PyErr_SetInterruptEx").is_some() {
            Ok(three(10))
        } else {
            Err(Unsupported::TooOld)
        };
    };
    let mut bytes = [0; 4];
    symbol
        .offset
        .and_then(|offset| file.read_at(offset, &mut bytes).ok())
        .ok_or(Unsupported::Unreadable("Py_Version"))?;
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
