//! Where to look for CUPTI.
//!
//! The loader gives a later `libcupti.so.13` the one that is already there. So the program's own
//! environment comes before the toolkit: a framework that loads CUPTI after us must get its own.

use std::env;
use std::path::{Path, PathBuf};

use crate::loaded::{self, file_name};

const MAJORS: [u32; 2] = [13, 12];
const TOOLKIT_FOLDERS: [&str; 3] = ["lib64", "extras/CUPTI/lib64", "lib"];

/// What the process's variables and paths say, read once on the program's thread.
#[derive(Debug, Default)]
pub struct Environment {
    setting: Option<PathBuf>,
    program: PathBuf,
    /// Folders such as a virtual environment, with `bin` and `lib` under them.
    prefixes: Vec<PathBuf>,
    python_path: Vec<PathBuf>,
    library_path: Vec<PathBuf>,
    toolkits: Vec<PathBuf>,
}

impl Environment {
    pub fn read() -> Self {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let folders = |name| {
            env::split_paths(&variable(name).unwrap_or_default())
                .filter(|folder| folder.is_absolute())
                .collect()
        };
        // A virtual environment's `python` is a link out of it, so the unresolved paths go first.
        let programs = [
            loaded::started_as(),
            env::args_os().next().map(PathBuf::from),
            env::current_exe().ok(),
        ];
        let prefixes = programs.into_iter().flatten().filter_map(|program| {
            let bin = program.parent().filter(|bin| file_name(bin) == "bin")?;
            Some(std::path::absolute(bin).ok()?.parent()?.to_owned())
        });
        Self {
            setting: variable("GPUFL_CUPTI_PATH"),
            program: env::current_exe().unwrap_or_default(),
            prefixes: prefixes
                .chain(variable("VIRTUAL_ENV"))
                .chain(variable("CONDA_PREFIX"))
                .chain(variable("HOME").map(|home| home.join(".local")))
                .chain(["/usr/local".into()])
                .collect(),
            python_path: folders("PYTHONPATH"),
            library_path: folders("LD_LIBRARY_PATH"),
            toolkits: (variable("CUDA_HOME").into_iter())
                .chain(variable("CUDA_PATH"))
                .collect(),
        }
    }
}

/// The files to try, best first.
#[derive(Debug)]
pub struct Plan {
    pub candidates: Vec<PathBuf>,
    /// Whether the user or the program chose them, so that no other may stand in.
    pub is_binding: bool,
}

fn runtime(loaded: &[PathBuf]) -> Option<&PathBuf> {
    (loaded.iter()).find(|path| file_name(path).starts_with("libcudart.so"))
}

/// The CUDA runtime's major version. A runtime that is linked statically gives `None`.
pub fn runtime_major(loaded: &[PathBuf]) -> Option<u32> {
    major_in_name(runtime(loaded)?)
}

pub fn plan(environment: &Environment, loaded: &[PathBuf], driver_major: Option<u32>) -> Plan {
    let (runtime, runtime_major) = (runtime(loaded), runtime_major(loaded));
    // One that is too new stays last in the list, so that the failure can name it.
    let mut majors = MAJORS;
    majors.sort_by_key(|&major| {
        let too_new = driver_major.is_some_and(|driver| major > driver);
        (too_new, Some(major) != runtime_major)
    });
    let names = majors.map(|major| PathBuf::from(format!("libcupti.so.{major}")));
    let files_in = |folders: Vec<PathBuf>| -> Vec<PathBuf> {
        let paths = (names.iter()).flat_map(|name| folders.iter().map(move |at| at.join(name)));
        paths.filter(|path| path.is_file()).collect()
    };

    let mut chosen = loaded.to_vec();
    chosen.retain(|path| file_name(path).starts_with("libcupti"));
    if let Some(setting) = &environment.setting {
        chosen = files_in(vec![setting.clone()]);
        if chosen.is_empty() {
            chosen.push(match setting.is_dir() {
                true => setting.join(&names[0]),
                false => setting.clone(),
            });
        }
    }
    if !chosen.is_empty() {
        return Plan {
            candidates: chosen,
            is_binding: true,
        };
    }
    let mut candidates = files_in(python_folders(environment, loaded));
    // Only Python imports a framework later, so no other program need put up with another version.
    let mut files = loaded.iter().chain([&environment.program]);
    let has_python = files.any(|path| file_name(path).contains("python"));
    let is_unfit = |path: &mut PathBuf| !has_python && major_in_name(path) != Some(majors[0]);
    let last_resorts = Vec::from_iter(candidates.extract_if(.., is_unfit));
    let beside_runtime = runtime.and_then(|path| Some(path.parent()?.parent()?.to_owned()));
    let own_toolkits = beside_runtime
        .into_iter()
        .chain(environment.toolkits.clone());
    candidates.extend(files_in(toolkit_folders(own_toolkits)));
    // The bare names would find these too, but a failure could not then name the file.
    candidates.extend(files_in(environment.library_path.clone()));
    candidates.extend(names.iter().cloned());
    let installed = children(Path::new("/usr/local"), "cuda").chain(["/opt/cuda".into()]);
    candidates.extend(files_in(toolkit_folders(installed)));
    candidates.extend(last_resorts);
    Plan {
        candidates,
        is_binding: false,
    }
}

fn python_folders(environment: &Environment, loaded: &[PathBuf]) -> Vec<PathBuf> {
    const SITES: [&str; 2] = ["site-packages", "dist-packages"];
    let wheels = |site: &Path| ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"].map(|at| site.join(at));
    // A loaded extension module shows which packages the program really uses.
    let mut in_use: Vec<&Path> = (loaded.iter())
        .filter_map(|path| path.ancestors().find(|at| SITES.contains(&file_name(at))))
        .collect();
    in_use.dedup();
    in_use.extend(environment.python_path.iter().map(PathBuf::as_path));
    let mut folders: Vec<PathBuf> = in_use.into_iter().flat_map(wheels).collect();
    for prefix in &environment.prefixes {
        for python in children(&prefix.join("lib"), "python3") {
            folders.extend(SITES.iter().flat_map(|site| wheels(&python.join(site))));
        }
        folders.push(prefix.join("lib"));
    }
    folders
}

fn toolkit_folders(toolkits: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    toolkits
        .flat_map(|toolkit| TOOLKIT_FOLDERS.map(|folder| toolkit.join(folder)))
        .collect()
}

/// The entries of `folder` whose names begin with `start`: that name itself, then the newest first.
fn children(folder: &Path, start: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| file_name(path).starts_with(start));
    paths.sort_by_key(|path| std::cmp::Reverse((file_name(path) == start, path.clone())));
    paths.into_iter()
}

/// The CUDA major version in a name such as `libcupti.so.13`. The toolkit also has names that go by
/// year, which say nothing.
pub fn major_in_name(path: &Path) -> Option<u32> {
    let (_, version) = file_name(path).split_once(".so.")?;
    let major = version.split('.').next()?.parse().ok()?;
    (major < 100).then_some(major)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHEEL_13: &str = "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libcupti.so.13";
    const WHEEL_12: &str = "venv/lib/python3.12/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12";
    const TOOLKIT: &str = "toolkit/extras/CUPTI/lib64/libcupti.so.13";

    fn machine() -> (tempfile::TempDir, Environment) {
        let root = tempfile::tempdir().unwrap();
        for file in [WHEEL_13, WHEEL_12, TOOLKIT].map(|file| root.path().join(file)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let environment = Environment {
            program: "/usr/bin/python3.12".into(),
            prefixes: vec![root.path().join("venv")],
            toolkits: vec![root.path().join("toolkit")],
            ..Environment::default()
        };
        (root, environment)
    }

    #[test]
    fn the_programs_environment_comes_before_the_toolkit() {
        let (root, environment) = machine();
        let expected = [WHEEL_13, WHEEL_12, TOOLKIT].map(|file| root.path().join(file));
        assert_eq!(plan(&environment, &[], Some(13)).candidates[..3], expected);
    }

    #[test]
    fn a_native_program_gets_the_toolkits_version_13_before_a_wheels_12() {
        let (root, mut environment) = machine();
        environment.program = "/usr/bin/solver".into();
        std::fs::remove_file(root.path().join(WHEEL_13)).unwrap();
        let first = |loaded: &[PathBuf]| plan(&environment, loaded, Some(13)).candidates.remove(0);
        assert_eq!(first(&[]), root.path().join(TOOLKIT));
        for library in ["/x/lib/libcudart.so.12", "/lib/libpython3.12.so.1.0"] {
            assert_eq!(first(&[library.into()]), root.path().join(WHEEL_12));
        }
    }

    #[test]
    fn the_driver_and_the_runtime_pick_the_major_version() {
        let (root, environment) = machine();
        let first = |loaded: &[PathBuf], driver| plan(&environment, loaded, driver).candidates;
        let twelve = root.path().join(WHEEL_12);
        assert_eq!(first(&[], Some(12))[0], twelve);
        assert_eq!(
            first(&["/x/lib/libcudart.so.12".into()], Some(13))[0],
            twelve
        );
    }

    #[test]
    fn a_loaded_extension_module_gives_away_its_environment() {
        let (root, _) = machine();
        let module = root
            .path()
            .join("venv/lib/python3.12/site-packages/cupy/core.so");
        let candidates = plan(&Environment::default(), &[module], None).candidates;
        assert_eq!(candidates[0], root.path().join(WHEEL_13));
    }

    #[test]
    fn nothing_stands_in_for_the_loaded_library_or_the_setting() {
        let (root, mut environment) = machine();
        let loaded = [PathBuf::from("/torch/libcupti-ae79a72e.so.12")];
        assert_eq!(plan(&environment, &loaded, Some(13)).candidates, loaded);
        let file = root.path().join(TOOLKIT);
        for setting in [&file, file.parent().unwrap()] {
            environment.setting = Some(setting.into());
            assert_eq!(plan(&environment, &loaded, None).candidates, [&*file]);
        }
    }
}
