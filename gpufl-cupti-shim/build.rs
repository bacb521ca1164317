//! Links the shim so that its probes work, and so that it loads wherever glibc 2.28 or later runs.
//!
//! The shim is preloaded into containers that are often older than the machine that built it, and a
//! preloaded library that needs a newer glibc keeps every program there from starting. So this holds for a
//! build from source too, which has no old glibc to link against.

use std::io;
use std::path::Path;
use std::process::Command;

/// Functions that glibc 2.32 to 2.34 moved into libc under new versions, by their old library and
/// version. Every later glibc still has them there. Any left out fails a test.
const MOVED: &[(&str, &[(&str, &str)])] = &[
    (
        "libdl.so.2",
        &[
            ("GLIBC_2.2.5", "dladdr dlerror dlopen dlsym"),
            ("GLIBC_2.3.3", "dladdr1 dlinfo"),
        ],
    ),
    (
        "libpthread.so.0",
        &[
            (
                "GLIBC_2.2.5",
                "pthread_attr_getguardsize pthread_attr_getstack pthread_attr_setstacksize \
                 pthread_create pthread_detach pthread_getattr_np pthread_getspecific pthread_join \
                 pthread_key_create pthread_key_delete pthread_once pthread_setspecific \
                 pthread_getcpuclockid pthread_sigmask __pthread_key_create",
            ),
            ("GLIBC_2.12", "pthread_setname_np"),
        ],
    ),
];

/// glibc came to arm64 with this version, which stands there for all before it.
const FIRST_ON_ARM64: &str = "GLIBC_2.17";

/// Functions that glibc 2.28 lacks. `src/old_glibc.rs` has our own.
const REPLACED: [&str; 4] = ["stat64", "fstat64", "gettid", "_dl_find_object"];

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // CUPTI and NVTX keep pointers into the library, and its thread never ends.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // The wrappers have CUPTI's names. Without this, a shim that is loaded after CUPTI would get CUPTI's
    // functions when it takes their addresses.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    // lld packs segments into shared file pages, and the kernel then raises the wrong copy of a
    // semaphore. GNU ld does not, and ignores the flag.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,separate-loadable-segments");
    if variable("TARGET").ends_with("-linux-gnu") {
        link_portably(&Path::new(&variable("OUT_DIR")).join("stand-ins"))?;
    }
    Ok(())
}

/// Puts stand-ins for system libraries first on the linker's path. The unit tests link the same way.
fn link_portably(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for (soname, versions) in MOVED {
        if variable("CARGO_CFG_TARGET_ARCH") == "aarch64" {
            let all = Vec::from_iter(versions.iter().map(|(_, functions)| *functions));
            stand_in(folder, soname, &[(FIRST_ON_ARM64, &all.join(" "))])?;
        } else {
            stand_in(folder, soname, versions)?;
        }
    }
    // A preloaded library that needed the system's libgcc_s would force it on every program, in
    // place of the newer one that a conda environment brings. So the unwinder is linked in.
    std::fs::write(folder.join("libgcc_s.so"), "INPUT(-lgcc_eh)")?;
    println!("cargo::rustc-link-arg=-L{}", folder.display());
    for function in REPLACED {
        println!("cargo::rustc-link-arg=-Wl,--wrap={function}");
    }
    Ok(())
}

/// Builds a library that only declares functions, under the name that `-l` looks for.
fn stand_in(folder: &Path, soname: &str, versions: &[(&str, &str)]) -> io::Result<()> {
    let (mut source, mut script) = (String::new(), String::new());
    for (version, functions) in versions {
        script += &format!("{version} {{ {}; }};\n", functions.replace(' ', "; "));
        source.extend(
            functions
                .split(' ')
                .map(|name| format!("void {name}(void) {{}}\n")),
        );
    }
    std::fs::write(folder.join("declare.c"), source)?;
    std::fs::write(folder.join("versions.map"), script)?;
    let compiler = std::env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let status = Command::new(&compiler)
        .current_dir(folder)
        .args(["-shared", "-fPIC", "-nostdlib", "declare.c", "-o"])
        .arg(Path::new(soname).with_extension(""))
        .arg(format!(
            "-Wl,--version-script=versions.map,-soname={soname}"
        ))
        .status()?;
    match status.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "{compiler} cannot build a stand-in for {soname}"
        ))),
    }
}
