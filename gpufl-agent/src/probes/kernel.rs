//! What the programs must be told about the running kernel.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail};
use btf_rs::{Btf, Type};
use gpufl_abi::maps::KernelLayout;

use crate::arch;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
/// The fixed inode of the initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub fn layout() -> anyhow::Result<KernelLayout> {
    let btf = Btf::from_file(BTF_PATH).with_context(|| format!("cannot read {BTF_PATH}"))?;
    let offset = |path: &str| {
        offset_of(&btf, path).with_context(|| format!("this kernel's BTF has no {path}"))
    };
    let [area, address] = arch::TRAMPOLINE_FIELDS.map_or([Ok(0), Ok(0)], |it| it.map(offset));
    Ok(KernelLayout {
        task_thread_pointer: offset(arch::THREAD_POINTER_FIELD)?,
        task_mm: offset("task_struct.mm")?,
        mm_start_stack: offset("mm_struct.start_stack")?,
        mm_arg_start: offset("mm_struct.arg_start")?,
        mm_env_start: offset("mm_struct.env_start")?,
        mm_env_end: offset("mm_struct.env_end")?,
        task_group_leader: offset("task_struct.group_leader")?,
        task_thread_pid: offset("task_struct.thread_pid")?,
        pid_level: offset("pid.level")?,
        pid_numbers: offset("pid.numbers")?,
        namespace_inode: offset("pid_namespace.ns.inum")?,
        task_parent: offset("task_struct.real_parent")?,
        task_uprobes: offset("task_struct.utask")?,
        uprobes_returns: offset("uprobe_task.return_instances")?,
        return_slot: offset("return_instance.stack")?,
        return_address: offset("return_instance.orig_ret_vaddr")?,
        return_next: offset("return_instance.next")?,
        mm_uprobes_area: area?,
        area_address: address?,
        reserved: 0,
    })
}

/// See [`gpufl_abi::maps::Config::pid_namespace`].
pub fn pid_namespace() -> anyhow::Result<u32> {
    let inode = std::fs::metadata("/proc/self/ns/pid")
        .context("cannot read /proc/self/ns/pid")?
        .ino();
    Ok(if inode == INITIAL_PID_NAMESPACE {
        0
    } else {
        inode as u32
    })
}

/// The offset in bytes of `struct.field.field…`.
fn offset_of(btf: &Btf, path: &str) -> anyhow::Result<u32> {
    let mut names = path.split('.');
    let candidates = btf.resolve_types_by_name(names.next().unwrap_or(path))?;
    let Some(mut current) = candidates
        .into_iter()
        .find(|found| matches!(found, Type::Struct(_)))
    else {
        bail!("no such struct");
    };
    let mut bits = 0;
    for name in names {
        let (offset, inner) = member(btf, &current, name).context("no such field")?;
        (bits, current) = (bits + offset, inner);
    }
    Ok(bits / 8)
}

/// A member's offset in bits and its type. It may lie in a nameless struct or union.
fn member(btf: &Btf, parent: &Type, name: &str) -> Option<(u32, Type)> {
    let (Type::Struct(parent) | Type::Union(parent)) = parent else {
        return None;
    };
    parent.members.iter().find_map(|field| {
        let inner = || btf.resolve_chained_type(field).ok();
        match btf.resolve_name(field).unwrap_or_default().as_str() {
            "" => member(btf, &inner()?, name)
                .map(|(offset, found)| (field.bit_offset() + offset, found)),
            found if found == name => Some((field.bit_offset(), inner()?)),
            _ => None,
        }
    })
}
