//! Finds the script in Python's command line. Any other argument may be a secret, so a command line
//! that is not understood gives no name.

use std::path::Path;

use crate::procfs::{self, Stat};

/// Python's short options that take no value.
const SWITCHES: &str = "bBdEiIOPqRsStuvx";

/// Beyond it, a process is not searched for the script that started it.
const MAX_ANCESTORS: usize = 8;

pub fn split_arguments(block: &str) -> Vec<String> {
    block.split('\0').take(32).map(String::from).collect()
}

/// The script that started a Python worker. One that `multiprocessing` has spawned, or that has set its title,
/// shows none itself.
pub fn of_ancestors(pid: u32) -> Option<String> {
    let lineage = std::iter::successors(Some(pid), |&pid| Some(Stat::read(pid)?.parent));
    let ancestors = lineage.take_while(|&pid| procfs::runs_python(pid)).skip(1);
    ancestors.take(MAX_ANCESTORS).find_map(|pid| {
        let arguments = split_arguments(&procfs::text(pid, "cmdline")?);
        name(&arguments).map(String::from)
    })
}

/// The name of the script or module, if the program is Python.
pub fn name(arguments: &[String]) -> Option<&str> {
    let mut arguments = arguments.iter().map(String::as_str);
    file_name(arguments.next()?).filter(|program| is_python(program))?;
    loop {
        let options = match arguments.next()? {
            "-" => return None,
            "--" => return file_name(arguments.next().filter(|script| *script != "-")?),
            "--check-hash-based-pycs" => {
                arguments.next();
                continue;
            }
            argument => match argument.strip_prefix('-') {
                Some(options) => options.trim_start_matches(|option| SWITCHES.contains(option)),
                None => return file_name(argument),
            },
        };
        if options.is_empty() {
            continue;
        }
        // An option's value is the rest of its argument, or else the next argument.
        let (option, rest) = options.split_at_checked(1)?;
        let value = if rest.is_empty() {
            arguments.next()?
        } else {
            rest
        };
        match option {
            "m" => return Some(value),
            "W" | "X" => {}
            _ => return None,
        }
    }
}

fn file_name(path: &str) -> Option<&str> {
    Path::new(path).file_name()?.to_str()
}

/// Such as `python`, `python3.12` or `python3.14t`.
fn is_python(program: &str) -> bool {
    let version = program
        .trim_end_matches(['d', 'm', 't'])
        .strip_prefix("python");
    version.is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_script_is_taken() {
        for (command, expected) in [
            ("./python-server SECRET", None),
            ("pythonic SECRET", None),
            ("python -Ic SECRET", None),
            ("python -cSECRET SECRET", None),
            ("python - SECRET", None),
            ("python -- - SECRET", None),
            ("python --unknown SECRET job.py", None),
            ("python -Z SECRET job.py", None),
            ("python -uX SECRET job.py", Some("job.py")),
            ("python -BW SECRET -Xc job.py SECRET", Some("job.py")),
            (
                "python --check-hash-based-pycs never job.py",
                Some("job.py"),
            ),
            ("/bin/python3.14t -u -- /w/job.py SECRET", Some("job.py")),
            ("python3 -um torch.run SECRET", Some("torch.run")),
            ("python3 -Imtorch.run SECRET", Some("torch.run")),
        ] {
            let arguments = Vec::from_iter(command.split(' ').map(String::from));
            assert_eq!(super::name(&arguments), expected, "{command}");
        }
    }
}
