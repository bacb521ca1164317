//! What the kernel says about a mapping, and its text form in `/proc/PID/maps`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// An executable mapping, from a perf `MMAP2` record or a line of `/proc/PID/maps`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MapRecord {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// The file offset that is mapped at `start`.
    pub offset: u64,
    /// The major and minor number of the file's device.
    pub device: (u32, u32),
    /// The file's inode, or zero for anonymous memory.
    pub inode: u64,
    /// The inode's generation, or zero where it is unknown.
    pub generation: u64,
    /// The path, or a name such as `[vdso]`.
    pub path: PathBuf,
}

/// The executable mappings in the text of a `/proc/PID/maps`. Malformed lines are skipped.
pub fn parse_maps(text: &[u8]) -> impl Iterator<Item = MapRecord> {
    text.split(|&byte| byte == b'\n').filter_map(parse_line)
}

fn parse_line(line: &[u8]) -> Option<MapRecord> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let (start, end) = field()?.split_once('-')?;
    if field()?.as_bytes().get(2) != Some(&b'x') {
        return None;
    }
    let offset = field()?;
    let (major, minor) = field()?.split_once(':')?;
    let inode = field()?.parse().ok()?;
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let record = MapRecord {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(offset)?,
        device: (hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?),
        inode,
        generation: 0,
        path: OsStr::from_bytes(path).into(),
    };
    (record.start < record.end).then_some(record)
}
