//! Recognises an interpreter from its files alone, so the process need not be running.

use std::path::Path;
use std::sync::Arc;

use gpufl_abi::python::{self, Symbols};

use super::trampoline::Trampolines;
use super::{Interpreter, Unsupported};
use crate::{AddressSpace, ObjectFile, Symbol};

const MAX_CANDIDATES: usize = 16;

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

/// The file that holds an interpreter, and the program if that is another.
struct Images<'a>(&'a Image, Option<&'a Image>);

impl Symbols for Images<'_> {
    fn address(&self, name: &str) -> Option<u64> {
        let Self(image, program) = self;
        let own = image.address(&image.file.symbol(name)?);
        // A program that links to libpython gets its own copy of each variable that it names, and the
        // library then uses that copy too.
        let copy = program.and_then(|it| Some(it.address(&it.file.dynamic_symbol(name)?)));
        Some(copy.unwrap_or(own))
    }

    fn constant(&self, name: &str, bytes: &mut [u8]) -> Option<()> {
        let file = &self.0.file;
        file.read_at(file.symbol(name)?.offset?, bytes).ok()
    }
}

fn describe(image: &Image, program: Option<&Image>) -> Result<Interpreter, Unsupported> {
    let file = &image.file;
    let (version, layout) = python::describe(&Images(image, program))?;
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
