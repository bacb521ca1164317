//! Bundles the HTML report's TypeScript, in `page`, with the libraries that it draws with.
//!
//! It works in `OUT_DIR`, and leaves `page.js` and `page.css` there. Without the feature `page`
//! they are empty, and Node.js is not needed.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const LOCK: &str = "package-lock.json";
const FIX: &str = "The HTML report's timeline and graphs are built with Node.js 18 or later and npm, \
which `cargo xtask setup --build-only` installs, and with packages from npm's registry. \
To build without that part, pass `--no-default-features`, with `--features record` if gpufl should record.";

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result {
    for input in ["src", "package.json", LOCK, "tsconfig.json"] {
        println!("cargo::rerun-if-changed=page/{input}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var_os("CARGO_FEATURE_PAGE").is_none() {
        fs::write(out.join("page.js"), "")?;
        return Ok(fs::write(out.join("page.css"), "")?);
    }
    let page = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("page");
    install(&page, &out)?;
    // Through the link, imports find the libraries here, and not any that lie beside the sources.
    let _ = fs::remove_file(out.join("src"));
    std::os::unix::fs::symlink(page.join("src"), out.join("src"))?;
    fs::copy(page.join("tsconfig.json"), out.join("tsconfig.json"))?;
    run(Command::new(out.join("node_modules/.bin/esbuild"))
        .current_dir(&out)
        .args(["src/main.tsx", "--bundle", "--minify", "--outfile=page.js"])
        .args(["--preserve-symlinks", "--format=esm", "--log-level=warning"])
        .arg(format!("--banner:js=/*\n{}*/", licences(&out)?)))
}

/// Installs the locked packages in `out`, unless it has them.
fn install(page: &Path, out: &Path) -> Result {
    let (lock, stamp) = (fs::read(page.join(LOCK))?, out.join("installed"));
    if fs::read(&stamp).is_ok_and(|installed| installed == lock) {
        return Ok(());
    }
    for file in ["package.json", LOCK] {
        fs::copy(page.join(file), out.join(file))?;
    }
    run(Command::new("npm")
        .current_dir(out)
        .args(["ci", "--omit=dev", "--ignore-scripts", "--prefer-offline"])
        .args(["--no-audit", "--no-fund"]))?;
    Ok(fs::write(stamp, lock)?)
}

/// The libraries' licences, which ask to go with every copy.
fn licences(out: &Path) -> Result<String> {
    let packages = fs::read_dir(out.join("node_modules"))?.flatten();
    let texts = packages.filter_map(|it| fs::read_to_string(it.path().join("LICENSE")).ok());
    Ok(Vec::from_iter(BTreeSet::from_iter(texts))
        .join("\n")
        .replace("*/", "* /"))
}

fn run(command: &mut Command) -> Result {
    let program = command.get_program().display().to_string();
    let output =
        (command.output()).map_err(|error| format!("cannot run {program}: {error}. {FIX}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        said.lines()
            .for_each(|line| println!("cargo::warning={line}"));
        return Err(format!("{program} failed ({}). {FIX}", output.status).into());
    }
    Ok(())
}
