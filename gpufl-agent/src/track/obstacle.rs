//! Why a process cannot be followed for the moment. It is tried again.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Stuck,
    FileLimit,
}

impl Obstacle {
    pub fn detail(self) -> &'static str {
        match self {
            Self::Stuck => {
                "a call that gpufl made for this process did not return, as when memory is locked or a file system does not answer"
            }
            Self::FileLimit => {
                "gpufl had too many files open to follow this process. Raise its hard limit, as with `ulimit -n` or LimitNOFILE"
            }
        }
    }
}
