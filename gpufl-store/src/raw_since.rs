//! The file in which retention records the time from which no raw event has expired.

use std::io::ErrorKind;
use std::path::Path;

use crate::directory::Directory;
use crate::error::Context;
use crate::{Error, Result, Timestamp};

/// The file that holds [`crate::Store::raw_since`], in RFC 3339.
const RAW_SINCE: &str = "_raw_since";
const RAW_SINCE_DRAFT: &str = "_raw_since.tmp";

/// Records `since`, unless a later time is recorded already.
pub(crate) fn advance(root: &Directory, since: Timestamp) -> Result<()> {
    if read(root.path()).is_ok_and(|recorded| recorded >= Some(since)) {
        return Ok(());
    }
    root.replace(RAW_SINCE, RAW_SINCE_DRAFT, format!("{since}\n").as_bytes())
}

pub(crate) fn read(root: &Path) -> Result<Option<Timestamp>> {
    let path = root.join(RAW_SINCE);
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.doing("read", &path)?,
    };
    let time = text.trim().parse::<jiff::Timestamp>().ok();
    let ns = time.and_then(|time| time.as_nanosecond().try_into().ok());
    let damaged = || Error::unreadable(&path, "it should hold one time in RFC 3339; remove it");
    ns.map(|ns| Some(Timestamp(ns))).ok_or_else(damaged)
}
