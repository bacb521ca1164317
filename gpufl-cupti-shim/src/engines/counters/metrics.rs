//! Turns metrics' names into CUPTI's configuration, and its counters into their values.

use std::ffi::{CString, c_char, c_void};

use cupti_sys::engines::counters::{
    self as sys, AddMetrics, Availability, BaseMetrics, CloseHost, ConfigSize, Counters, Evaluate,
    GetConfig, OpenHost, SubMetrics,
};

use crate::engines::tools::{self, Context, Outcome, Tools, call};

const SUGGESTIONS: usize = 3;

/// CUPTI's knowledge of one chip's metrics. One that has refused a name refuses all later ones.
struct Host {
    api: Counters,
    handle: *mut c_void,
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and is not used again.
        unsafe {
            (self.api.close_host)(&mut CloseHost {
                host: self.handle,
                ..CloseHost::default()
            })
        };
    }
}

pub struct Metrics {
    host: Host,
    names: Vec<CString>,
    pointers: Vec<*const c_char>,
    pub config: Vec<u8>,
}

impl Metrics {
    pub fn new(tools: &Tools, api: Counters, context: Context) -> Outcome<Self> {
        let list = gpufl_abi::text_field(&tools.settings.metrics).split(|&byte| byte == b',');
        let names: Vec<_> = list.filter_map(|name| CString::new(name).ok()).collect();
        let pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let (chip, context) = (tools.chip(context)?, context.handle());
        // SAFETY: each array has the size that CUPTI asked for or is told, and names are C strings.
        unsafe {
            let size = call!(tools, api.availability, Availability { context })?.size;
            let mut availability = vec![0; size];
            call!(
                tools,
                api.availability,
                Availability {
                    context,
                    size,
                    image: availability.as_mut_ptr()
                }
            )?;
            let open = || {
                let opened = call!(
                    tools,
                    api.open_host,
                    OpenHost {
                        kind: sys::RANGE_PROFILER,
                        chip,
                        availability: availability.as_ptr()
                    }
                );
                opened.map(|opened| Host {
                    api,
                    handle: opened.host,
                })
            };
            let host = open()?;
            if let Err(trouble) = call!(
                tools,
                api.add_metrics,
                AddMetrics {
                    host: host.handle,
                    names: pointers.as_ptr(),
                    count: pointers.len()
                }
            ) {
                let fresh = open()?;
                let wrong: Vec<_> = names
                    .iter()
                    .filter_map(|name| fresh.explain(tools, name.to_str().ok()?))
                    .collect();
                return Err(if wrong.is_empty() {
                    trouble
                } else {
                    wrong.join(". ")
                });
            }
            let size = call!(tools, api.config_size, ConfigSize { host: host.handle })?.size;
            let mut config = vec![0; size];
            call!(
                tools,
                api.get_config,
                GetConfig {
                    host: host.handle,
                    size,
                    config: config.as_mut_ptr()
                }
            )?;
            Ok(Self {
                host,
                names,
                pointers,
                config,
            })
        }
    }

    pub fn names(&self) -> &[*const c_char] {
        &self.pointers
    }

    /// Each metric of the one launch that `data` holds.
    pub fn evaluate(
        &self,
        tools: &Tools,
        data: &[u8],
    ) -> Outcome<impl Iterator<Item = (&[u8], f64)>> {
        let (host, names, count) = (
            self.host.handle,
            self.pointers.as_ptr(),
            self.pointers.len(),
        );
        let mut values = vec![0.0; count];
        // SAFETY: each pointer comes with its length.
        unsafe {
            call!(
                tools,
                self.host.api.evaluate,
                Evaluate {
                    host,
                    data: data.as_ptr(),
                    size: data.len(),
                    names,
                    count,
                    values: values.as_mut_ptr()
                }
            )
        }?;
        Ok(self.names.iter().map(|name| name.as_bytes()).zip(values))
    }
}

/// # Safety
/// `names` must be null, or point to `count` C strings.
unsafe fn strings(names: *const *const c_char, count: usize) -> Vec<String> {
    // SAFETY: by the caller's promise.
    let name = |index| String::from_utf8_lossy(unsafe { tools::text(*names.add(index)) }).into();
    (0..if names.is_null() { 0 } else { count })
        .map(name)
        .collect()
}

impl Host {
    /// Says that there is no such metric and which are near, or gives `None` if there is one.
    fn explain(&self, tools: &Tools, wanted: &str) -> Option<String> {
        let host = self.handle;
        let mut bases = Vec::new();
        for kind in 0..sys::METRIC_TYPES {
            // SAFETY: the host is alive, and CUPTI gives an array with its length.
            let names = unsafe {
                call!(tools, self.api.base_metrics, BaseMetrics { host, kind })
                    .map(|found| strings(found.names, found.count))
            };
            bases.extend(names.ok()?.into_iter().map(|name| (kind, name)));
        }
        // A base may have dots of its own. What follows it names a roll-up, such as `.sum`.
        let stem = wanted.split('.').next().unwrap_or(wanted);
        bases.sort_by_cached_key(|(_, base)| match wanted.strip_prefix(base.as_str()) {
            Some(rest) if rest.is_empty() || rest.starts_with('.') => 0,
            _ => distance(stem, base),
        });
        let mut near = Vec::new();
        for (kind, name) in bases.into_iter().take(SUGGESTIONS) {
            let base = CString::new(name.as_str()).ok()?;
            // SAFETY: as above, and the base is a C string.
            let endings = unsafe {
                call!(
                    tools,
                    self.api.sub_metrics,
                    SubMetrics {
                        host,
                        kind,
                        base: base.as_ptr()
                    }
                )
                .map(|found| strings(found.names, found.count))
            };
            near.extend(endings.ok()?.iter().map(|ending| format!("{name}{ending}")));
        }
        near.sort_by_cached_key(|name| distance(wanted, name));
        near.truncate(SUGGESTIONS);
        (near.first()? != wanted).then(|| {
            format!(
                "this GPU has no metric `{wanted}`; the nearest are {}",
                near.join(", ")
            )
        })
    }
}

/// How many bytes must be inserted, removed or replaced to turn one text into the other.
fn distance(from: &str, to: &str) -> usize {
    let mut costs: Vec<usize> = (0..=to.len()).collect();
    for old in from.bytes() {
        let mut diagonal = costs[0];
        costs[0] += 1;
        for (index, new) in to.bytes().enumerate() {
            let replaced = diagonal + usize::from(old != new);
            diagonal = costs[index + 1];
            costs[index + 1] = replaced.min(diagonal + 1).min(costs[index] + 1);
        }
    }
    costs[to.len()]
}
