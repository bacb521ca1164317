//! Numbers the names and stacks that the page's views share, so that each is stored once.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_query::frames::{SourceLine, is_informative, is_user_code};
use gpufl_query::{IDLE_CAUSES, Sample, View, operator_name};
use gpufl_store::{Frame, FrameKind, Stack};
use serde::{Serialize, Serializer};

use crate::escape::plain;
use crate::flamegraph::path::{ESTIMATED, Naming, Role, path};

/// The parent of a root, and the operator of a site that has none.
pub const NONE: i64 = -1;

/// A page grows large and slow with more in a profile or in the timeline, and each further one is too
/// thin to see.
const MAX_STACKS: usize = 10_000;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Process,
    Python,
    Native,
    Marker,
    Module,
    Gpu,
    /// A cause of idle time.
    Idle,
    Operator,
    Range,
}

#[derive(Serialize)]
pub struct Name {
    kind: Kind,
    short: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    full: Option<String>,
    /// Where it is in the program, if its file is known.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "place")]
    pub place: Option<SourceLine>,
    /// Whether it is the user's code, or a line that something is charged to.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub own: bool,
    /// The modules that a folded row sums.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    members: Vec<usize>,
    /// What a cause of idle time means.
    #[serde(skip_serializing_if = "Option::is_none")]
    about: Option<&'static str>,
}

/// A place as its file and line.
fn place<S: Serializer>(place: &Option<SourceLine>, out: S) -> Result<S::Ok, S::Error> {
    let pair = (place.as_ref()).map(|it| (it.file.as_deref().map(plain), it.line));
    pair.serialize(out)
}

/// All stacks as one tree. A node comes after its parent.
#[derive(Default, Serialize)]
struct Nodes {
    parent: Vec<i64>,
    name: Vec<usize>,
}

/// The stacks that values are charged to: the last node of each, its source line and its operator.
#[derive(Default, Serialize)]
struct Sites {
    node: Vec<i64>,
    line: Vec<usize>,
    operator: Vec<i64>,
}

#[derive(Serialize)]
pub struct Catalog {
    pub names: Vec<Name>,
    nodes: Nodes,
    sites: Sites,
    #[serde(skip)]
    index: Index,
    #[serde(skip)]
    style: Style,
}

#[derive(Default)]
struct Index {
    names: HashMap<(Kind, String), usize>,
    nodes: HashMap<(i64, usize), i64>,
    sites: HashMap<(i64, usize, i64), usize>,
}

/// How stacks are named.
pub struct Style {
    pub view: View,
    pub group_by: Vec<String>,
    /// Whether to leave lines out, so that two versions of a program can be compared.
    pub by_function: bool,
}

/// A source line does not say which kind of frame it came from, so those kinds share their names.
fn key(kind: Kind, full: &str) -> (Kind, String) {
    match kind {
        Kind::Python | Kind::Marker => (Kind::Native, full.into()),
        Kind::Idle => (Kind::Gpu, full.into()),
        _ => (kind, full.into()),
    }
}

impl Catalog {
    pub fn new(style: Style) -> Self {
        Self {
            names: Vec::new(),
            nodes: Nodes::default(),
            sites: Sites::default(),
            index: Index::default(),
            style,
        }
    }

    pub fn find(&self, kind: Kind, full: &str) -> Option<usize> {
        self.index.names.get(&key(kind, full)).copied()
    }

    pub fn name(&mut self, kind: Kind, short: &str, full: &str) -> usize {
        *self.index.names.entry(key(kind, full)).or_insert_with(|| {
            let cause = IDLE_CAUSES.iter().find(|(label, _)| *label == full);
            self.names.push(Name {
                kind,
                short: plain(short).into(),
                full: (short != full).then(|| plain(full).into()),
                place: None,
                own: false,
                members: Vec::new(),
                about: cause.map(|(_, about)| *about),
            });
            self.names.len() - 1
        })
    }

    pub fn line(&mut self, line: &SourceLine) -> usize {
        self.located(Kind::Native, line, true)
    }

    /// A name for several modules together.
    pub fn modules(&mut self, title: &str, paths: &[Arc<str>]) -> usize {
        let members = Vec::from_iter(paths.iter().map(|it| self.name(Kind::Module, it, it)));
        if let [only] = members[..] {
            return only;
        }
        let name = self.name(Kind::Module, title, &paths.join(", "));
        self.names[name].members = members;
        name
    }

    fn located(&mut self, kind: Kind, line: &SourceLine, own: bool) -> usize {
        let at = if self.style.by_function {
            let function = line.function_only();
            self.name(kind, &function, &function)
        } else {
            self.name(kind, &line.to_string(), &line.full())
        };
        let name = &mut self.names[at];
        name.own |= own;
        if line.file.is_some() && !self.style.by_function {
            name.place.get_or_insert_with(|| line.clone());
        }
        at
    }

    /// The site of the sample that is number `rank` by weight, from zero.
    pub fn ranked_site(&mut self, sample: &Sample, rank: usize) -> usize {
        match rank < MAX_STACKS {
            true => self.site(sample),
            false => self.abridged_site(sample),
        }
    }

    /// The site of a sample, whose stack has all its frames.
    pub fn site(&mut self, sample: &Sample) -> usize {
        // The page hides Python or native frames by itself.
        let view = match self.style.view {
            View::All => View::All,
            _ => View::Default,
        };
        let stack = match sample.is_sampled {
            true => view.apply_to_sampled(&sample.stack),
            false => view.apply(&sample.stack),
        };
        self.site_with(sample, stack)
    }

    /// The same with fewer frames, for a stack that is too light to be worth its size. Sums by line,
    /// module, operator and kernel stay whole.
    fn abridged_site(&mut self, sample: &Sample) -> usize {
        let frames = sample.stack.frames().iter();
        let modules = frames.filter(|it| it.kind == FrameKind::Module).cloned();
        let marker = Frame::new(FrameKind::Marker, "[smaller stacks]");
        let frames = Vec::from_iter([marker].into_iter().chain(modules));
        self.site_with(sample, Stack::new(frames))
    }

    fn site_with(&mut self, sample: &Sample, stack: Stack) -> usize {
        let node = self.node(&Sample {
            stack,
            ..sample.clone()
        });
        let frames = sample.stack.frames();
        let line = self.line(&SourceLine::of(frames));
        let operator = operator_name(frames, sample.operation.as_deref().unwrap_or_default());
        let operator = operator.map_or(NONE, |it| self.name(Kind::Operator, &it, &it) as i64);
        let site = self.index.sites.entry((node, line, operator));
        *site.or_insert_with(|| {
            self.sites.node.push(node);
            self.sites.line.push(line);
            self.sites.operator.push(operator);
            self.sites.node.len() - 1
        })
    }

    /// The last node of a sample's path.
    fn node(&mut self, sample: &Sample) -> i64 {
        let namings = match self.style.by_function {
            true => [Naming::Function; 2],
            false => [Naming::Short, Naming::Full],
        };
        let [short, full] = namings.map(|naming| path(sample, &self.style.group_by, naming));
        let stack = sample.stack.frames();
        let mut frames = stack.iter().peekable();
        let mut node = NONE;
        for ((role, short), (_, full)) in short.into_iter().zip(full) {
            let is_frame = role != Role::Process && full != ESTIMATED;
            let frame = frames.next_if(|_| is_frame);
            let own = frame.is_some_and(|frame| is_user_code(frame, stack));
            let name = match (role, frame) {
                (Role::Python, Some(frame)) if frame.kind == FrameKind::Module => {
                    self.name(Kind::Module, &short, &full)
                }
                (Role::Python, Some(frame)) => {
                    self.located(Kind::Python, &SourceLine::at(frame), own)
                }
                (Role::Native, Some(frame)) if own => {
                    self.located(Kind::Native, &SourceLine::at(frame), own)
                }
                // It is all that says why time passed, so no choice of frames hides it.
                (_, Some(it)) if it.kind == FrameKind::Interpreter && is_informative(it, stack) => {
                    self.name(Kind::Marker, &short, &full)
                }
                (Role::Process, _) => self.name(Kind::Process, &short, &full),
                (Role::Gpu, Some(_)) => self.name(Kind::Gpu, &short, &full),
                (_, None) if is_frame => {
                    let kind = if role == Role::Gpu {
                        Kind::Gpu
                    } else {
                        Kind::Idle
                    };
                    self.name(kind, &short, sample.operation.as_deref().unwrap_or(&full))
                }
                (Role::Marker, _) => self.name(Kind::Marker, &short, &full),
                _ => self.name(Kind::Native, &short, &full),
            };
            node = *self.index.nodes.entry((node, name)).or_insert_with(|| {
                self.nodes.parent.push(node);
                self.nodes.name.push(name);
                self.nodes.name.len() as i64 - 1
            });
        }
        node
    }
}
