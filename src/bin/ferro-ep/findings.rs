//! What `doctor` has found, as text and as JSON.

use ferro_ep::memory::{HandleKind, Reachability};
use ferro_ep::{Backend, Error};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::links::{self, Peer};

/// What a process sees before it opens anything.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub host: String,
    pub driver: Option<String>,
    /// Why a driver that is installed does not start.
    pub driver_error: Option<String>,
    pub cuda_visible_devices: Option<String>,
    pub gpus: Vec<Gpu>,
    pub imex: String,
    /// The CUDA release that its kernels were built with, if it has any.
    pub built_with: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
}

/// What one rank found when it set up a heap and a buffer as the flags ask.
#[derive(Default, Serialize, Deserialize)]
pub struct Setup {
    pub device: Option<String>,
    pub clique: Option<String>,
    pub handle: Option<String>,
    pub domain: Vec<usize>,
    /// On a GPU, whether the kernels were loaded.
    pub kernels_loaded: Option<bool>,
    /// On a GPU, "works" or the reason why a buffer refuses it.
    pub mask_missing: Option<String>,
    /// On a GPU, one for each other rank of its domain.
    pub links: Vec<Peer>,
    /// Present if there are several NVLink domains.
    pub network: Option<Carrier>,
    pub warnings: Vec<String>,
}

/// What carries a rank's rows to other NVLink domains. Of the group, only `engine` is known.
#[derive(Default, Serialize, Deserialize)]
pub struct Carrier {
    pub engine: String,
    pub provider: Option<String>,
    pub nic: Option<String>,
    /// On a GPU, whether the NIC reads and writes its memory.
    pub gpu_direct: Option<bool>,
    pub link: Option<Link>,
}

/// What the bare engine achieved with one rank of another domain.
#[derive(Serialize, Deserialize)]
pub struct Link {
    pub peer: usize,
    pub latency_us: f64,
    pub gbps: f64,
}

pub struct Findings {
    pub backend: Backend,
    pub machines: Vec<Machine>,
    pub setups: Vec<Setup>,
    pub survey: Reachability,
    pub threads: bool,
}

impl Findings {
    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.machines.len()
    }

    /// Why `rank` cannot map the memory of `peer`, if it cannot.
    fn obstacle(&self, kind: HandleKind, rank: usize, peer: usize) -> Option<String> {
        self.survey.check(kind, rank, peer).err().map(|error| match error {
            Error::Unreachable { cause, .. } => cause,
            other => other.to_string(),
        })
    }

    fn reached(&self, kind: HandleKind, rank: usize) -> Vec<usize> {
        self.ranks().filter(|&peer| self.survey.check(kind, rank, peer).is_ok()).collect()
    }

    /// One object for each rank.
    pub fn json(&self) -> Vec<String> {
        let line = |rank: usize| {
            let trial = |kind: HandleKind| {
                let reason = |peer| self.obstacle(kind, rank, peer);
                let failure = |peer| reason(peer).map(|why| json!({"rank": peer, "reason": why}));
                let trial = json!({
                    "works": reason(rank).is_none(),
                    "reason": reason(rank),
                    "reaches": self.reached(kind, rank),
                    "unreachable": self.ranks().filter_map(failure).collect::<Vec<_>>(),
                });
                (kind.to_string(), trial)
            };
            let (machine, setup) = (&self.machines[rank], &self.setups[rank]);
            let line = json!({
                "rank": rank,
                "host": machine.host,
                "driver": machine.driver,
                "driver_error": machine.driver_error,
                "cuda_visible_devices": machine.cuda_visible_devices,
                "gpus": machine.gpus,
                "imex": machine.imex,
                "backend": self.backend.to_string(),
                "device": setup.device,
                "clique": setup.clique,
                "tried": self.survey.kinds().map(trial).collect::<serde_json::Map<_, _>>(),
                "handle": setup.handle,
                "domain": setup.domain,
                "built_with": machine.built_with,
                "kernels_loaded": setup.kernels_loaded,
                "mask_missing": setup.mask_missing,
                "links": setup.links,
                "network": setup.network,
                "warnings": setup.warnings,
            });
            line.to_string()
        };
        self.ranks().map(line).collect()
    }

    /// Ranks with the same findings share their lines.
    pub fn text(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (machine, ranks) in alike(self.ranks(), |rank| &self.machines[rank]) {
            lines.push(format!("{} on host {}", named(&ranks), machine.host));
            lines.extend(self.describe_machine(machine, &ranks));
        }

        lines.push(format!("\nhandles tried on the {} backend", self.backend));
        for kind in self.survey.kinds() {
            lines.extend(self.describe_kind(kind).iter().map(|finding| row(kind, finding)));
        }
        if self.threads && self.ranks().len() > 1 {
            lines.push(row("note", "these ranks are threads; use mpirun to try between processes"));
        }

        if let Some(handle) = &self.setups[0].handle
            && self.setups.iter().all(|setup| setup.handle.is_some())
        {
            let domains = alike(self.ranks(), |rank| &self.setups[rank].domain);
            let domains: Vec<_> = domains.iter().map(|(domain, _)| named(domain)).collect();
            lines.push("\nset-up with these flags".into());
            lines.extend([row("handle", handle), row("domains", domains.join("; "))]);
            let Setup { kernels_loaded, mask_missing, warnings, .. } = &self.setups[0];
            let kernels = kernels_loaded.map(|loaded| if loaded { "loaded" } else { "not loaded" });
            lines.extend(kernels.map(|state| row("kernels", state)));
            lines.extend(mask_missing.iter().map(|finding| row("masking", finding)));
            lines.extend(self.describe_network());
            lines.extend(warnings.iter().map(|warning| row("warning", warning)));
        }
        let by_rank: Vec<_> = self.setups.iter().map(|setup| &setup.links[..]).collect();
        lines.extend(links::table(&by_rank));
        lines
    }

    fn describe_machine(&self, machine: &Machine, ranks: &[usize]) -> Vec<String> {
        let absent = "none with a visible GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
        let driver = machine.driver_error.as_deref().or(machine.driver.as_deref());
        let mut lines = vec![row("driver", driver.unwrap_or(absent))];
        lines.push(match &machine.built_with {
            Some(release) => row("build", format!("kernels for {release}")),
            None => row("build", "only the host backend, since it was made without nvcc"),
        });
        if let Some(visible) = &machine.cuda_visible_devices {
            lines.push(row("visible", format!("CUDA_VISIBLE_DEVICES={visible}")));
        }
        for (ordinal, Gpu { uuid, name }) in machine.gpus.iter().enumerate() {
            let uses = |&rank: &usize| self.setups[rank].device.as_ref() == Some(uuid);
            let users: Vec<_> = ranks.iter().copied().filter(uses).collect();
            let usage = users.first().map_or(String::new(), |&first| {
                let clique = self.setups[first].clique.as_deref();
                format!(", {}, {}", clique.unwrap_or("no multi-node clique"), named(&users))
            });
            lines.push(row(format!("GPU {ordinal}"), format!("{name}, {uuid}{usage}")));
        }
        lines.push(row("IMEX", &machine.imex));
        lines
    }

    fn describe_network(&self) -> Vec<String> {
        let carrier = |rank: usize| self.setups[rank].network.as_ref();
        let description = |rank| {
            let Carrier { engine, provider, nic, gpu_direct, .. } = carrier(rank)?;
            let memory = gpu_direct.map(|direct| match direct {
                true => "GPU memory is direct".to_owned(),
                false => "GPU memory is staged in pinned memory".to_owned(),
            });
            let provider = provider.as_ref().map(|name| format!("provider {name}"));
            let nic = nic.as_ref().map(|name| format!("NIC {name}"));
            let parts = [Some(engine.clone()), provider, nic, memory];
            Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
        };
        let carriers = alike(self.ranks(), description).into_iter().filter_map(|(text, ranks)| {
            Some(row("network", format!("{}: {}", named(&ranks), text?)))
        });
        let links = self.ranks().filter_map(|rank| {
            let Link { peer, latency_us, gbps } = carrier(rank)?.link.as_ref()?;
            Some(row("link", format!("rank {rank} to {peer}: {latency_us:.1} us, {gbps:.2} GB/s")))
        });
        carriers.chain(links).collect()
    }

    fn describe_kind(&self, kind: HandleKind) -> Vec<String> {
        let outcome = |rank| {
            self.obstacle(kind, rank, rank).map_or_else(|| Ok(self.reached(kind, rank)), Err)
        };
        let mut findings = Vec::new();
        for (outcome, ranks) in alike(self.ranks(), outcome) {
            let (who, first) = (named(&ranks), ranks[0]);
            match outcome {
                Err(reason) => findings.push(format!("fails on {who}: {reason}")),
                Ok(reached) => {
                    findings.push(format!("works from {who} to {}", named(&reached)));
                    let example = self.ranks().find_map(|peer| {
                        let reason = self.obstacle(kind, first, peer)?;
                        Some(format!("but not from rank {first} to rank {peer}: {reason}"))
                    });
                    findings.extend(example);
                }
            }
        }
        findings
    }
}

fn row(label: impl ToString, value: impl std::fmt::Display) -> String {
    format!("  {:<8} {}", label.to_string(), value.to_string().replace('\n', "\n           "))
}

/// The ranks for each distinct value, in order of their first rank.
fn alike<T: PartialEq>(
    ranks: impl Iterator<Item = usize>,
    value: impl Fn(usize) -> T,
) -> Vec<(T, Vec<usize>)> {
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for rank in ranks {
        let value = value(rank);
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, group)) => group.push(rank),
            None => groups.push((value, vec![rank])),
        }
    }
    groups
}

/// "rank 3", or "ranks 0-2, 5".
fn named(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_with_equal_findings_are_named_in_runs() {
        let groups = alike(0..6, |rank| rank == 3);
        let names: Vec<_> = groups.iter().map(|(_, ranks)| named(ranks)).collect();
        assert_eq!(names, ["ranks 0-2, 4-5", "rank 3"]);
    }
}
