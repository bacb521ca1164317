//! Names PyTorch's modules as its `ModuleTracker` does: the outermost module's class, then the
//! attributes that lead from it, as in `Net.layers.0.mlp`.
//!
//! A module does not know its own name. Its parent has it, in the dict `_modules`.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use gpufl_abi::python::Module;

use super::Objects;

/// Containers such as `ModuleList` are never called, so a module can lie this far below its caller.
const MAX_DEPTH: usize = 6;
/// How many modules one stack's searches may look into.
const MAX_VISITS: usize = 2048;
/// How many modules and names are remembered.
const MAX_REMEMBERED: usize = 1 << 14;
const MAX_MODELS: usize = 16;
const MAX_ANCESTORS: usize = 32;
const MAX_PATH_BYTES: usize = 512;

/// Each has its name and its address.
type Children = Arc<[(Box<str>, u64)]>;

/// What has been read of one process's modules, each by its address.
#[derive(Default)]
pub struct ModuleNames {
    children: HashMap<u64, Children>,
    child_count: usize,
    /// The module that each was last found under. A checkpoint later calls it with no other around it.
    parents: HashMap<u64, u64>,
    /// The outermost modules, and the addresses of their children.
    models: HashMap<u64, Vec<u64>>,
    /// The address of the string `_modules`, which is interned.
    key: u64,
    visits: usize,
}

impl ModuleNames {
    /// The paths of modules that are calling each other, outermost first. One that cannot be read is empty.
    pub fn paths(&mut self, objects: &Objects, modules: &[Module]) -> Vec<String> {
        if self.parents.len() > MAX_REMEMBERED {
            self.parents.clear();
        }
        self.visits = 0;
        let mut paths: Vec<String> = Vec::new();
        for module in modules {
            // A module that was made for one call is gone by now, and another object may be in its place.
            let is_alive = objects.class_of(module.address) == Some(module.class);
            let mut callers = modules.iter().zip(&paths).rev().filter(|_| is_alive);
            let under_caller = callers.find_map(|(caller, path)| {
                Some(format!(
                    "{path}{}",
                    self.find(objects, caller.address, module.address)?
                ))
            });
            let path = under_caller
                .or_else(|| {
                    is_alive.then(|| self.under_parent(objects, module.address, MAX_ANCESTORS))?
                })
                .or_else(|| objects.class_name(module.class));
            let mut path = path.unwrap_or_default();
            path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
            paths.push(path);
        }
        paths
    }

    /// Makes the next searches see modules that were added meanwhile.
    pub fn forget_children(&mut self) {
        (self.children, self.child_count) = Default::default();
    }

    /// Whether there is anything that could go stale.
    pub fn has_models(&self) -> bool {
        !self.models.is_empty()
    }

    /// Whether a model has lost one of its children, as when it was freed. Everything is then forgotten.
    pub fn is_stale(&mut self, objects: &Objects) -> bool {
        self.forget_children();
        let models = std::mem::take(&mut self.models);
        let is_stale = (models.iter())
            .any(|(&model, children)| !self.addresses(objects, model).starts_with(children));
        match is_stale {
            true => *self = Self::default(),
            false => self.models = models,
        }
        is_stale
    }

    /// The path of a module under its last parent. One that has none is remembered as a model.
    fn under_parent(&mut self, objects: &Objects, module: u64, ancestors: usize) -> Option<String> {
        if let Some(&parent) = self.parents.get(&module).filter(|_| ancestors > 0)
            && let Some(names) = self.find(objects, parent, module)
        {
            let outer = self.under_parent(objects, parent, ancestors - 1);
            return Some(outer.or_else(|| objects.class_name(objects.class_of(parent)?))? + &names);
        }
        let children = self.addresses(objects, module);
        if !children.is_empty() && self.models.len() < MAX_MODELS {
            self.models.entry(module).or_insert(children);
        }
        None
    }

    /// The shortest way from `outer` to `inner`, with a dot before each name.
    fn find(&mut self, objects: &Objects, outer: u64, inner: u64) -> Option<String> {
        if outer == inner {
            return Some(String::new());
        }
        let mut queue = VecDeque::from([(outer, String::new(), 1)]);
        while let Some((module, way, depth)) = queue.pop_front() {
            self.visits += 1;
            (self.visits <= MAX_VISITS).then_some(())?;
            let children = self.children(objects, module);
            if let Some((name, _)) = children.iter().find(|child| child.1 == inner) {
                self.parents.insert(inner, outer);
                return Some(format!("{way}.{name}"));
            }
            let room = usize::from(depth < MAX_DEPTH) * MAX_VISITS.saturating_sub(queue.len());
            let deeper = children.iter().take(room);
            queue.extend(deeper.map(|(name, child)| (*child, format!("{way}.{name}"), depth + 1)));
        }
        None
    }

    fn addresses(&mut self, objects: &Objects, module: u64) -> Vec<u64> {
        let children = self.children(objects, module);
        children.iter().map(|child| child.1).collect()
    }

    fn children(&mut self, objects: &Objects, module: u64) -> Children {
        if let Some(children) = self.children.get(&module) {
            return children.clone();
        }
        if self.child_count > MAX_REMEMBERED {
            self.forget_children();
        }
        let children = self.read_children(objects, module).unwrap_or_default();
        self.child_count += 1 + children.len();
        self.children.insert(module, children.clone());
        children
    }

    fn read_children(&mut self, objects: &Objects, module: u64) -> Option<Children> {
        let attributes = objects.items(objects.attributes(module)?)?;
        let known = attributes.into_iter().find(|it| it.0 == self.key);
        let (key, children) = known.or_else(|| objects.attribute(module, "_modules"))?;
        self.key = key;
        let children = objects.items(children)?.into_iter();
        let named = children.filter_map(|(key, child)| Some((objects.name(key)?.into(), child)));
        Some(named.collect())
    }
}
