//! The user whom the command runs as. Under sudo that is the invoking user, whose environment sudo
//! has dropped and this module restores.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpufl_agent::procfs;
use nix::unistd::{self, Gid, Uid};

/// What sudo sets for root, whatever the user had.
const SET_BY_SUDO: [&str; 7] = [
    "HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "USER", "USERNAME",
];

#[derive(Clone, Debug)]
pub struct Ids {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl Ids {
    /// It only makes system calls, so it may be used between fork and exec.
    pub fn assume(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        unistd::setuid(self.uid)
    }
}

pub struct User {
    /// It is `None` when the user is the one that we run as.
    pub ids: Option<Ids>,
    pub environment: BTreeMap<OsString, OsString>,
}

impl User {
    pub fn find() -> anyhow::Result<Self> {
        let mut user = Self {
            ids: None,
            environment: std::env::vars_os().collect(),
        };
        let id = |name| user.variable(name)?.to_str()?.parse::<u32>().ok();
        let (true, Some(uid), Some(gid)) =
            (unistd::geteuid().is_root(), id("SUDO_UID"), id("SUDO_GID"))
        else {
            return Ok(user);
        };
        let account = unistd::User::from_uid(uid.into()).ok().flatten();
        let name = user
            .variable("SUDO_USER")
            .and_then(OsStr::to_str)
            .or(account.as_ref().map(|account| account.name.as_str()));
        let groups = match name.and_then(|name| CString::new(name).ok()) {
            Some(name) => {
                unistd::getgrouplist(&name, gid.into()).context("cannot list the user's groups")?
            }
            None => vec![gid.into()],
        };
        user.ids = (uid != 0).then_some(Ids {
            uid: uid.into(),
            gid: gid.into(),
            groups,
        });
        user.restore(environment_before_sudo(), account);
        Ok(user)
    }

    /// What was given on sudo's command line, as in `sudo A=1 gpufl`, stays.
    fn restore(
        &mut self,
        before: Option<Vec<(OsString, OsString)>>,
        account: Option<unistd::User>,
    ) {
        self.environment
            .retain(|name, _| !name.as_encoded_bytes().starts_with(b"SUDO_"));
        if let Some(account) = account {
            let own = [
                ("HOME", account.dir.into_os_string()),
                ("USER", account.name.clone().into()),
                ("LOGNAME", account.name.into()),
            ];
            self.environment
                .extend(own.map(|(name, value)| (name.into(), value)));
        }
        let Some(before) = before else {
            return tracing::warn!(
                "cannot read your environment from before sudo; if the command needs it, use sudo -E"
            );
        };
        for (name, value) in before {
            if SET_BY_SUDO.iter().any(|set| name == *set) && !sudo_assigned(&name)
                || !self.environment.contains_key(&name)
            {
                self.environment.insert(name, value);
            }
        }
    }

    /// Makes this process the user's too.
    pub fn assume(&mut self) -> anyhow::Result<()> {
        let ids = self.ids.take();
        (ids.map_or(Ok(()), |it| it.assume())).context("cannot become the user who ran sudo")
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment
            .get(OsStr::new(name))
            .map(OsString::as_os_str)
    }

    /// Looks along the user's `PATH`, so that a mistyped name fails before anything is set up.
    pub fn find_program(&self, name: &OsStr) -> io::Result<PathBuf> {
        let runnable = |path: PathBuf| match path.metadata()? {
            file if file.is_file() && file.permissions().mode() & 0o111 != 0 => Ok(path),
            _ => Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it is not an executable file",
            )),
        };
        if name.as_encoded_bytes().contains(&b'/') {
            return runnable(name.into());
        }
        let folders =
            std::env::split_paths(self.variable("PATH").unwrap_or("/usr/bin:/bin".as_ref()));
        let mut found =
            folders.filter_map(|folder| runnable(Path::new(".").join(folder).join(name)).ok());
        found
            .next()
            .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "command not found in PATH"))
    }
}

/// The sudo that started us. With a terminal there are two in a row, and the outer is the user's.
fn sudo() -> Option<u32> {
    let is_sudo = |(_, stat): &(u32, procfs::Stat)| stat.name == "sudo" || stat.name == "sudo-rs";
    procfs::lineage(std::process::id())
        .skip_while(|process| !is_sudo(process))
        .take_while(is_sudo)
        .last()
        .map(|(pid, _)| pid)
}

/// Whether sudo's command line sets the variable, itself or through `env`.
fn sudo_assigned(name: &OsStr) -> bool {
    let arguments = sudo()
        .and_then(|pid| procfs::text(pid, "cmdline"))
        .unwrap_or_default();
    let own = std::env::args_os().next().unwrap_or_default();
    let mut before_us = arguments
        .split('\0')
        .take_while(|argument| own != *argument);
    before_us.any(|argument| {
        argument
            .split_once('=')
            .is_some_and(|(assigned, _)| name == assigned)
    })
}

/// `/proc` shows the block that the kernel made at exec, with all that sudo and the loader drop.
fn environment_before_sudo() -> Option<Vec<(OsString, OsString)>> {
    procfs::environment(sudo()?)
}
