//! Names PyTorch's modules as its `ModuleTracker` does: the outermost module's class, then the
//! attributes that lead from it, as in `Net.layers.0.mlp`.
//!
//! A module does not know its own name. Its parent has it, in the dict `_modules`.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use gpufl_abi::python::Module;

use super::Objects;
use super::objects::Footprint;

/// Containers such as `ModuleList` are never called, so a module can lie this far below its caller.
const MAX_DEPTH: usize = 6;
/// How many modules one stack's searches may look into.
const MAX_VISITS: usize = 2048;
/// How many modules and names are remembered.
const MAX_REMEMBERED: usize = 1 << 15;
/// A model that is found unchanged in so many rounds, over at least [`BRIEF_NS`], was not made for one call.
const SETTLED_ROUNDS: u64 = 20;
/// If a model is replaced this soon after it was read, others may come and go between two rounds.
pub const BRIEF_NS: u64 = 250_000_000;
const MAX_ANCESTORS: usize = 32;
const MAX_PATH_BYTES: usize = 512;
/// Classes that only hold a model. Paths that began with them would not tell two models apart.
const WRAPPERS: [&str; 5] = [
    "DataParallel",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
];

/// Each has its name and its address.
type Children = Arc<[(Box<str>, u64)]>;

/// What a module's `_modules` held.
struct Contents {
    /// It is `None` if the object is no module, or has been freed.
    children: Option<Children>,
    /// A hash of those, and of the addresses of the module's dicts. So a new module gives a new hash.
    hash: u64,
    footprint: Footprint,
    /// The last round in which this was found to be so.
    round: u64,
    /// In how many later rounds it has been found unchanged.
    age: u64,
    /// When it was first found so.
    since_ns: u64,
}

/// A module's path, and the modules whose children gave its last part, as in [`Named::holders`].
type Place = (String, Vec<(u64, u64)>);

/// How one stack's modules were named.
#[derive(Clone)]
pub struct Named {
    /// Each module, outermost first, with a hash of its path unless it goes by its class.
    modules: Vec<(Module, Option<u64>)>,
    /// The modules whose children gave those paths, each with its [`Contents::hash`].
    holders: Vec<(u64, u64)>,
    /// Whether the model had gone by then, or was taken to have.
    is_gone: bool,
    /// When the paths were read.
    read_ns: u64,
}

impl Named {
    fn is_recent(&self, now_ns: u64) -> bool {
        now_ns < self.read_ns + BRIEF_NS
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.modules) + size_of_val(&*self.holders)
    }
}

/// What has been read of one process's modules, each by its address.
#[derive(Default)]
pub struct ModuleNames {
    contents: HashMap<u64, Contents>,
    child_count: usize,
    /// The module that each was last found under. A checkpoint later calls it with no other around it.
    parents: HashMap<u64, u64>,
    /// For new stacks that arrive after their model has gone. A place's key is a hash of its module and of
    /// those that called it.
    places: HashMap<u64, Place>,
    classes: HashMap<u64, String>,
    /// The address of the string `_modules`, which is interned.
    key: u64,
    round: u64,
    /// The time of that round.
    now_ns: u64,
    /// What this round has found out about modules.
    alive: HashMap<Module, bool>,
    /// Whether a new model has ever taken the place of an old one.
    has_rebuilt: bool,
    /// The classes that have had a short-lived model. The modules of such a model get no paths until it has
    /// lasted for [`SETTLED_ROUNDS`], since its launches may be those of another at the same addresses.
    brief: HashSet<u64>,
    /// These two are of the stack that is being named.
    visits: usize,
    holders: Vec<(u64, u64)>,
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl ModuleNames {
    /// A new time begins a round, in which what was read is compared with the program's memory before its use.
    pub fn set_time(&mut self, now_ns: u64) {
        if std::mem::replace(&mut self.now_ns, now_ns) != now_ns {
            self.round += 1;
            self.alive = HashMap::default();
        }
    }

    /// The paths of modules that are calling each other, outermost first. That of a wrapper is empty, as is
    /// one that cannot be read.
    pub fn paths(&mut self, objects: &Objects, modules: &[Module]) -> (Vec<String>, Named) {
        let found = self.search(objects, modules);
        // The program runs on, so it may have replaced the model during the search.
        let innermost = modules.iter().rfind(|it| self.is_alive(objects, it));
        if innermost.is_none_or(|it| objects.is_alive(it)) {
            return found;
        }
        self.alive.clear();
        self.search(objects, modules)
    }

    /// A module that was made for one call is gone by now, and another object may be in its place.
    fn is_alive(&mut self, objects: &Objects, module: &Module) -> bool {
        *(self.alive.entry(*module)).or_insert_with(|| objects.is_alive(module))
    }

    fn has_settled(&mut self, objects: &Objects, model: &Module) -> bool {
        let now_ns = self.now_ns;
        let it = self.contents(objects, model.address);
        it.children.is_some() && it.age >= SETTLED_ROUNDS && now_ns >= it.since_ns + BRIEF_NS
    }

    /// The model is read anew. If it has gone during this round, as at exit, its last calls keep their names.
    fn is_brief(&mut self, objects: &Objects, model: &Module) -> bool {
        self.brief.contains(&model.class)
            && self.is_alive(objects, model)
            && objects.is_alive(model)
            && !self.has_settled(objects, model)
    }

    fn search(&mut self, objects: &Objects, modules: &[Module]) -> (Vec<String>, Named) {
        if self.parents.len() > MAX_REMEMBERED {
            self.parents.clear();
        }
        if self.places.len() + self.classes.len() + self.brief.len() > MAX_REMEMBERED {
            (self.places, self.classes, self.brief) = Default::default();
        }
        let is_brief = (modules.first()).is_some_and(|it| self.is_brief(objects, it));
        let alive = modules
            .iter()
            .map(|it| !is_brief && self.is_alive(objects, it));
        let alive = Vec::from_iter(alive);
        self.visits = 0;
        let (mut paths, mut named) = (Vec::<String>::new(), Vec::new());
        for (depth, module) in modules.iter().enumerate() {
            let first_holder = self.holders.len();
            let can_hold = |it: &usize| alive[*it] && alive[depth] && !paths[*it].is_empty();
            let mut callers = (0..depth).rev().filter(can_hold);
            let under_caller = callers.find_map(|caller| {
                let names = self.find(objects, modules[caller].address, module.address)?;
                Some(format!("{}{names}", paths[caller]))
            });
            let path = under_caller.or_else(|| {
                let all_alive = !alive[..=depth].contains(&false);
                all_alive.then(|| self.under_parent(objects, module.address, MAX_ANCESTORS))?
            });
            // Without its dict, a module cannot be told from a later one at its address.
            let path = match module.dict == 0 || is_brief {
                true => path,
                false => self.or_last_path(hash(&modules[..=depth]), path, first_holder),
            };
            named.push((*module, path.as_ref().map(hash)));
            let mut path = path.unwrap_or_else(|| self.class_path(objects, module.class));
            path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
            paths.push(path);
        }
        let named = Named {
            modules: named,
            holders: std::mem::take(&mut self.holders),
            is_gone: matches!(alive[..], [false, _, ..]),
            read_ns: self.now_ns,
        };
        if named.is_gone && named.holders.is_empty() {
            self.brief.insert(modules[0].class);
        }
        (paths, named)
    }

    /// Remembers a path that was found, with the holders from `first_holder` on, or else recalls one.
    fn or_last_path(
        &mut self,
        key: u64,
        path: Option<String>,
        first_holder: usize,
    ) -> Option<String> {
        let Some(path) = path else {
            let (path, holders) = self.places.get(&key)?;
            self.holders.extend(holders);
            return Some(path.clone());
        };
        let holders = self.holders[first_holder..].to_vec();
        self.places.insert(key, (path.clone(), holders));
        Some(path)
    }

    /// The path of a module that goes by its class.
    fn class_path(&mut self, objects: &Objects, class: u64) -> String {
        (self.classes).extend(objects.class_name(class).map(|name| (class, name)));
        let name = (self.classes.get(&class)).filter(|name| !WRAPPERS.contains(&name.as_str()));
        name.cloned().unwrap_or_default()
    }

    /// Whether a stack's addresses may now belong to modules with other paths. A model that was freed, or is
    /// being taken apart, keeps its names, since its last calls arrive after it has gone.
    pub fn is_replaced(&mut self, objects: &Objects, named: &mut Named) -> bool {
        let Some(&(model, _)) = named.modules.first() else {
            return false;
        };
        if !self.has_changed(objects, model, named) {
            return false;
        }
        self.places.clear();
        // A part that is made for each call does not make the model around it short-lived.
        let hash_now = self.contents(objects, model.address).hash;
        let model_changed = (named.holders.iter())
            .any(|&(holder, hash)| holder == model.address && hash != hash_now);
        if model_changed && named.is_recent(self.now_ns) {
            self.brief.insert(model.class);
        }
        true
    }

    fn has_changed(&mut self, objects: &Objects, model: Module, named: &mut Named) -> bool {
        // It goes by its classes, but a model that stays in its place should have paths.
        if named.is_gone && self.has_settled(objects, &model) {
            return true;
        }
        if named.is_recent(self.now_ns)
            && !named.holders.is_empty()
            && self.is_brief(objects, &model)
        {
            return true;
        }
        let mut holders = named.holders.iter();
        if holders.all(|&(holder, hash)| self.contents(objects, holder).hash == hash) {
            return false;
        }
        // Once models follow each other, one that was never read may have come and gone at these addresses.
        if !self.is_alive(objects, &model) {
            self.has_rebuilt |= objects.is_taken(&model);
            if self.has_rebuilt {
                return true;
            }
        }
        // Whatever is at those addresses now.
        let modules = Vec::from_iter(named.modules.iter().map(|it| Module { dict: 0, ..it.0 }));
        let (_, now) = self.paths(objects, &modules);
        let pairs = || {
            (named.modules.iter().zip(&now.modules))
                .filter(|(old, new)| old.1.is_some() && old.1 != new.1)
        };
        let Some((_, outermost)) = pairs().next() else {
            named.holders = now.holders;
            return false;
        };
        self.is_alive(objects, &modules[0])
            && (outermost.1.is_some() || pairs().any(|(old, _)| objects.is_taken(&old.0)))
    }

    /// The path of a module under its last parent.
    fn under_parent(&mut self, objects: &Objects, module: u64, ancestors: usize) -> Option<String> {
        let parent = *self.parents.get(&module).filter(|_| ancestors > 0)?;
        let names = self.find(objects, parent, module)?;
        let outer = self.under_parent(objects, parent, ancestors - 1);
        Some(outer.or_else(|| objects.class_name(objects.class_of(parent)?))? + &names)
    }

    /// The shortest way from `outer` to `inner`, with a dot before each name.
    fn find(&mut self, objects: &Objects, outer: u64, inner: u64) -> Option<String> {
        if outer == inner {
            return Some(String::new());
        }
        let mut queue = VecDeque::from([(outer, String::new(), Vec::new())]);
        while let Some((module, way, mut holders)) = queue.pop_front() {
            self.visits += 1;
            (self.visits <= MAX_VISITS).then_some(())?;
            let contents = self.contents(objects, module);
            holders.push((module, contents.hash));
            let children = contents.children.clone().unwrap_or_default();
            if let Some((name, _)) = children.iter().find(|child| child.1 == inner) {
                self.parents.insert(inner, outer);
                self.holders.extend(holders);
                return Some(format!("{way}.{name}"));
            }
            let room =
                usize::from(holders.len() < MAX_DEPTH) * MAX_VISITS.saturating_sub(queue.len());
            let deeper = children.iter().take(room);
            queue.extend(
                deeper.map(|(name, child)| (*child, format!("{way}.{name}"), holders.clone())),
            );
        }
        None
    }

    fn contents(&mut self, objects: &Objects, module: u64) -> &Contents {
        let round = self.round;
        let known = self.contents.get_mut(&module);
        match known.filter(|it| it.round == round || objects.still_has(&it.footprint)) {
            Some(known) => {
                known.age += u64::from(std::mem::replace(&mut known.round, round) != round)
            }
            None => self.read(objects, module),
        }
        &self.contents[&module]
    }

    fn read(&mut self, objects: &Objects, module: u64) {
        if self.child_count > MAX_REMEMBERED {
            (self.contents, self.child_count) = Default::default();
        }
        let mut dicts = [0; 2];
        let (items, footprint) = objects.with_footprint(|| {
            dicts[0] = objects.attributes(module)?;
            let attributes = objects.items(dicts[0])?;
            let known = attributes.into_iter().find(|it| it.0 == self.key);
            let (key, children) = known.or_else(|| objects.attribute(module, "_modules"))?;
            (self.key, dicts[1]) = (key, children);
            objects.items(children)
        });
        let named = |(key, child)| Some((objects.name(key)?.into(), child));
        let children = items.map(|items| Children::from_iter(items.into_iter().filter_map(named)));
        let count = |it: &Contents| 1 + it.children.as_ref().map_or(0, |all| all.len());
        let hash = hash((&children, dicts));
        let same = self.contents.get(&module).filter(|it| it.hash == hash);
        let contents = Contents {
            hash,
            age: same.map_or(0, |it| it.age + 1),
            since_ns: same.map_or(self.now_ns, |it| it.since_ns),
            // What could not be read is tried again in each round.
            footprint: children.as_ref().map(|_| footprint).unwrap_or_default(),
            children,
            round: self.round,
        };
        self.child_count += count(&contents);
        self.child_count -= self
            .contents
            .insert(module, contents)
            .as_ref()
            .map_or(0, count);
    }
}
