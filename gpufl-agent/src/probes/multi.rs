//! Loads programs for multi-uprobe links. They need an attach type that aya cannot give yet, so
//! this relocates the object a second time, against the maps that aya made.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::Context;
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;
use aya_obj::generated::{BPF_F_SLEEPABLE, bpf_attr, bpf_cmd, bpf_prog_type};

pub struct Loader {
    object: Object,
    btf: OwnedFd,
}

impl Loader {
    pub fn new(ebpf: &Ebpf, object: &[u8]) -> anyhow::Result<Self> {
        let mut object = Object::parse(object)?;
        let features = aya::features().btf().context("the kernel takes no BTF")?;
        let btf = object
            .fixup_and_sanitize_btf(features)?
            .context("the object has no BTF")?
            .to_bytes();
        let btf = bpf(bpf_cmd::BPF_BTF_LOAD, |attributes| {
            attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
            attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
        })?;

        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions
            .iter()
            .filter_map(|(name, definition)| match ebpf.map(name)? {
                Map::Array(map)
                | Map::PerCpuArray(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::RingBuf(map) => {
                    Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definition))
                }
                _ => None,
            });
        let text_sections = object
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        object.relocate_maps(maps, &text_sections)?;
        object.relocate_calls(&text_sections)?;
        Ok(Self { object, btf })
    }

    pub fn load(&self, name: &str, sleepable: bool) -> anyhow::Result<OwnedFd> {
        let program = self.object.programs.get(name).context("no such program")?;
        let function = self
            .object
            .functions
            .get(&program.function_key())
            .context("no such function")?;
        let functions = function.func_info.func_info_bytes();
        let mut short_name = [0; 16];
        for (to, from) in short_name[..15].iter_mut().zip(name.bytes()) {
            *to = from as _;
        }
        Ok(bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            attributes.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            attributes.__bindgen_anon_3.expected_attach_type = usdt::attach::BPF_TRACE_UPROBE_MULTI;
            attributes.__bindgen_anon_3.prog_flags = if sleepable { BPF_F_SLEEPABLE } else { 0 };
            attributes.__bindgen_anon_3.prog_name = short_name;
            attributes.__bindgen_anon_3.license = program.license.as_ptr() as u64;
            attributes.__bindgen_anon_3.insns = function.instructions.as_ptr() as u64;
            attributes.__bindgen_anon_3.insn_cnt = function.instructions.len() as u32;
            attributes.__bindgen_anon_3.prog_btf_fd = self.btf.as_raw_fd() as u32;
            attributes.__bindgen_anon_3.func_info = functions.as_ptr() as u64;
            attributes.__bindgen_anon_3.func_info_cnt = function.func_info.len() as u32;
            attributes.__bindgen_anon_3.func_info_rec_size = function.func_info_rec_size as u32;
        })?)
    }
}

/// Runs a command that makes a descriptor.
fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the union holds only integers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    loop {
        // SAFETY: the attributes have the size given, and the kernel checks the addresses in them.
        let result = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                command as libc::c_int,
                &raw mut attributes,
                size_of::<bpf_attr>(),
            )
        };
        match nix::errno::Errno::result(result) {
            // SAFETY: the kernel just made this descriptor, and nothing else owns it.
            Ok(descriptor) => return Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
            // A signal interrupted the verifier.
            Err(nix::errno::Errno::EAGAIN) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
