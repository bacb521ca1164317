//! The processors that gpufl is built for. xtask itself runs on x86-64.

use std::path::PathBuf;
use std::process::Command;

use crate::shell::{cargo, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Processor {
    #[value(name = "x86-64")]
    X86_64,
    Arm64,
}

impl Processor {
    /// As Linux, Rust and Python call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    pub fn conda_platform(self) -> &'static str {
        match self {
            Self::X86_64 => "linux-64",
            Self::Arm64 => "linux-aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// The name of `gcc` or one of the binutils for it.
    pub fn gnu_tool(self, name: &str) -> String {
        match self {
            Self::X86_64 => name.into(),
            Self::Arm64 => format!("aarch64-linux-gnu-{name}"),
        }
    }

    /// Where `setup` installs a tool for it. An arm64 guest sees those of arm64 as `target/tools`.
    pub fn tool(self, path: &str) -> PathBuf {
        match self {
            Self::X86_64 => tool(path),
            Self::Arm64 => tool("arm64").join(path),
        }
    }

    /// A subcommand of cargo's that builds for it, with this C compiler.
    pub fn cargo(self, subcommand: &str, compiler: impl Into<PathBuf>) -> Command {
        let (triple, compiler) = (self.triple().replace('-', "_"), compiler.into());
        let linker = format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase());
        let mut cargo = cargo();
        cargo.args([subcommand, "--target", &self.triple()]);
        cargo.envs([(linker, &compiler), (format!("CC_{triple}"), &compiler)]);
        cargo
    }
}
