//! Each GPU's time, and each rank's.

use std::collections::BTreeMap;

use super::model::{Device, Quantiles, Rank};
use super::{Analysis, total};
use crate::source::Name;
use crate::timeline::DeviceTime;
use crate::words::units::share;

impl Analysis {
    /// The GPUs that ran selected work, each with its host, in order of host and UUID.
    pub fn device_times(&self) -> Vec<(String, &DeviceTime)> {
        let users: foldhash::HashMap<Name, _> = self
            .totals()
            .profiles
            .keys()
            .filter_map(|(_, origin)| Some((origin.device?, origin.process)))
            .collect();
        let ordered: BTreeMap<_, _> = (self.timeline().devices.iter())
            .filter_map(|time| {
                let host = self.who(*users.get(&time.uuid)?).host;
                Some(((host, self.source.names.text(time.uuid)), time))
            })
            .collect();
        ordered
            .into_iter()
            .map(|((host, _), time)| (host, time))
            .collect()
    }

    pub(super) fn devices(&self) -> Vec<Device> {
        let wall_ns = self.reading.gathered.span.ns();
        let device = |(host, time): (String, &DeviceTime)| {
            let uuid = self.source.names.text(time.uuid);
            let [busy_ns, idle_ns] =
                [&time.busy, &time.idle].map(|steps| total(steps.ns.iter().copied()));
            let observed_ns = busy_ns.saturating_add(idle_ns);
            Device {
                // An ordinal would be mistaken for CUDA's, which the store does not know.
                name: uuid.chars().take("GPU-01234567".len()).collect(),
                model: self
                    .source
                    .catalog
                    .device_label(&uuid, "gpu_model")
                    .unwrap_or_default(),
                device_uuid: uuid,
                host,
                busy_ns,
                idle_ns,
                unobserved_ns: wall_ns.saturating_sub(observed_ns),
                busy_share: share(busy_ns, observed_ns),
                selected_busy_ns: time.selected.ns,
                queue_delay: Quantiles::of(&time.queue_delay),
                readings: self
                    .metrics
                    .get(&time.uuid)
                    .map(|metrics| metrics.readings())
                    .unwrap_or_default(),
                estimated: time.estimated,
            }
        };
        let mut devices: Vec<_> = self.device_times().into_iter().map(device).collect();
        let names = foldhash::HashSet::from_iter(devices.iter().map(|device| &device.name));
        if names.len() < devices.len() {
            devices
                .iter_mut()
                .for_each(|device| device.name = device.device_uuid.to_string());
        }
        devices
    }

    /// The processes that ran collectives, once for each of their GPUs.
    pub(super) fn ranks(&self) -> Vec<Rank> {
        let tenants = self
            .timeline()
            .tenants
            .iter()
            .filter(|tenant| tenant.collectives > 0);
        let mut ranks = Vec::from_iter(tenants.map(|tenant| {
            Rank {
                job_id: self.source.catalog.process_label(tenant.process, "job_id"),
                rank: self.source.catalog.process_label(tenant.process, "rank"),
                who: self.who(tenant.process),
                device_uuid: self.source.names.text(tenant.device),
                compute_ns: tenant.compute.ns,
                collective_ns: tenant.collective.ns,
                overlap_ns: tenant
                    .compute
                    .ns
                    .saturating_sub(tenant.kernels.ns.saturating_sub(tenant.collective.ns)),
                collectives: tenant.collectives,
            }
        }));
        ranks.sort_by_key(|row| {
            let number = row.rank.as_ref().map(|rank| (rank.len(), rank.clone()));
            (
                row.job_id.clone(),
                number,
                row.who.clone(),
                row.device_uuid.clone(),
            )
        });
        ranks
    }
}
