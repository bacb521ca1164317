//! Sets `bpf_target_arch` to this machine's processor, or to the one in `AYA_BPF_TARGET_ARCH`.

fn main() -> aya_build::Result<()> {
    aya_build::emit_bpf_target_arch_cfg()
}
