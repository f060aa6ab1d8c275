//! Walks through a job's configurations, checking each. `check` and `bench` differ in what
//! they do next.

use ferro_ep::memory::Location;
use ferro_ep::{Buffer, Network, OnFailure};
use serde_json::json;

use crate::args::{RowMemory, spelling};
use crate::capacity::Capacity;
use crate::failure::{Failure, Result, to_stderr};
use crate::job::{Case, Job};
use crate::replicas::{Replicas, imbalance};
use crate::report::{Column, Record, Report};
use crate::team::Team;
use crate::trial::{Moved, Trial};
use crate::tuning::{self, Tuning};
use crate::workload::Workload;

/// More than the heap adds in all when it rounds up the sizes of a configuration's tensors.
const HEAP_SLACK: usize = 2048;

/// Calls `measure` on each configuration that passed, and prints a record with what it returns.
pub fn run(
    team: &Team,
    job: &Job,
    columns: &[Column],
    mut measure: impl FnMut(&mut Buffer, &mut Trial, &Report) -> Result<Record>,
) -> Result<()> {
    if team.leads() {
        job.notes.iter().for_each(|note| to_stderr(format_args!("note: {note}")));
    }
    if job.replicas != Replicas::Spares(0) {
        // The rows of each rank depend on the domains, and the size of the heap on those rows.
        let buffer = Buffer::new(team.group, &job.config.clone().build()?)?;
        job.domains.get_or_init(|| buffer.domains().to_vec());
        buffer.close(team.group)?;
    }
    let capacity = Capacity::new(team, job)?;
    capacity.check_estimate()?;
    let workloads_in = |domains: &[usize]| -> Vec<_> {
        job.cases().iter().map(|case| Workload::new(job, case, team.rank(), domains)).collect()
    };
    // Their sizes do not depend on the domains, which only a buffer knows.
    let mut workloads = workloads_in(&[]);
    let shared = workloads.iter().filter(|_| job.memories.contains(&RowMemory::Shared));
    let own_heap = shared.map(|work| work.expert_bytes() + HEAP_SLACK).max().unwrap_or(0);
    let heap_bytes = team.gather(own_heap)?.into_iter().max().unwrap_or(0);
    capacity.check(&workloads)?;

    let passes: Vec<_> =
        job.budgets.iter().flat_map(|&sms| job.tunings.iter().map(move |&it| (sms, it))).collect();
    let is_tuned = job.tunings != [Tuning::default()];
    let columns = &[if is_tuned { &tuning::COLUMNS[..] } else { &[] }, columns].concat();
    let mut times = tuning::Times::default();
    let configurations = passes.len() * workloads.len() * job.memories.len();
    let mut report = Report::new(team, job.json, columns, configurations);
    for (pass, &(sms, tuning)) in passes.iter().enumerate() {
        let config = tuning.apply(job.config.clone()).sms(sms).heap_bytes(heap_bytes).build()?;
        team.barrier()?;
        let mut buffer = Buffer::new(team.group, &config)?;
        // Every failure ends the command, which prints it once for all ranks.
        buffer.set_on_failure(OnFailure::Quiet);
        if pass == 0 {
            workloads = workloads_in(buffer.domains());
            buffer.warnings().iter().for_each(|warning| report.warn(warning));
            report.begin(&title(team, job, &buffer), buffer.network().is_some())?;
        }
        for workload in &mut workloads {
            for (visit, &memory) in job.memories.iter().enumerate() {
                let case = label(&workload.case, memory, buffer.sms());
                let label = if is_tuned { format!("{case} with {tuning}") } else { case.clone() };
                report.working_on(&label);
                if (pass, visit) == (0, 0) {
                    workload.store_expected()?;
                }
                let mut run = || {
                    let mut trial = Trial::new(&mut buffer, workload, memory.into())?;
                    let moved = trial.check(team, &mut buffer)?;
                    let mut record = describe(job, &buffer, workload, memory, moved);
                    record.extend(tuning.fields());
                    record.extend(measure(&mut buffer, &mut trial, &report)?);
                    Ok(record)
                };
                let outcome = run().map_err(|failure: Failure| failure.during(label));
                let record = outcome.inspect_err(|failure| team.note_missing(failure))?;
                times.add(sms, tuning, case, &record);
                report.add(&record)?;
            }
        }
        team.barrier()?;
        buffer.close(team.group)?;
    }
    report.end(&match configurations {
        1 => "Every row matches the oracle.".to_owned(),
        _ => format!("Every row of all {configurations} configurations matches the oracle."),
    })?;
    times.best().iter().try_for_each(|line| report.conclude(line))
}

fn domain_count(buffer: &Buffer) -> usize {
    buffer.domains().iter().max().map_or(1, |last| last + 1)
}

fn device_name(buffer: &Buffer) -> &str {
    match buffer.location() {
        Location::Cuda(device) => device.name(),
        _ => "cpu",
    }
}

fn title(team: &Team, job: &Job, buffer: &Buffer) -> String {
    let domains = buffer.network().map_or(String::new(), |info| {
        let carrier = match info.network {
            Network::Group => "the group".to_owned(),
            engine => format!("{engine} ({})", info.provider),
        };
        format!(" in {} NVLink domains over {carrier}", domain_count(buffer))
    });
    format!(
        "{} backend on {}, {} handles, {} mode, {} ranks as {}{domains}; hidden {}, top-{} of {} experts",
        buffer.backend(),
        device_name(buffer),
        buffer.handle_kind(),
        buffer.mode(),
        job.ranks,
        if team.world.is_some() { "processes" } else { "threads" },
        job.hidden,
        job.topk,
        job.experts,
    )
}

fn label(case: &Case, memory: RowMemory, sms: Option<usize>) -> String {
    let (op, layout, dtype) = (spelling(case.op), spelling(case.layout), spelling(case.payload));
    let sms = sms.map(|sms| format!(", {sms} SMs")).unwrap_or_default();
    format!("{op} ({layout}, {dtype}, {}, {} tokens{sms})", spelling(memory), case.tokens)
}

fn describe(
    job: &Job,
    buffer: &Buffer,
    workload: &Workload,
    memory: RowMemory,
    Moved { remote_bytes, network_bytes }: Moved,
) -> Record {
    let (case, row_bytes) = (&workload.case, workload.crossing_row_bytes());
    // Across domains there is no fixed minimum: it depends on which rank forwards each token.
    let minimum = (domain_count(buffer) == 1).then(|| case.placement.remote_rows() * row_bytes);
    let of_minimum =
        minimum.filter(|&bytes| bytes > 0).map(|bytes| remote_bytes as f64 / bytes as f64);
    let network = buffer.network();
    let engine = network.as_ref().filter(|info| info.network != Network::Group);
    vec![
        ("op", json!(spelling(case.op))),
        ("layout", json!(spelling(case.layout))),
        ("dtype", json!(spelling(case.payload))),
        ("memory", json!(spelling(memory))),
        ("sms", json!(buffer.sms())),
        ("tokens", json!(case.tokens)),
        ("hidden", json!(job.hidden)),
        ("experts", json!(job.experts)),
        ("topk", json!(job.topk)),
        ("ranks", json!(job.ranks)),
        ("backend", json!(buffer.backend().to_string())),
        ("mode", json!(buffer.mode().to_string())),
        ("staging_bytes", json!(buffer.staging_bytes())),
        ("handle", json!(buffer.handle_kind().to_string())),
        ("device", json!(device_name(buffer))),
        ("rows", json!(case.placement.row_counts().iter().sum::<usize>())),
        ("replicas", json!(job.replicas.to_string())),
        ("imbalance", json!(imbalance(&case.placement))),
        ("remote_bytes", json!(remote_bytes)),
        ("min_remote_bytes", json!(minimum)),
        ("remote_of_min", json!(of_minimum)),
        ("domains", json!(domain_count(buffer))),
        ("network", json!(network.as_ref().map(|info| info.network.to_string()))),
        ("provider", json!(engine.map(|info| &info.provider))),
        ("network_bytes", json!(network_bytes)),
        ("min_network_bytes", json!(case.placement.crossing_rows(buffer.domains()) * row_bytes)),
        ("check", json!("ok")),
    ]
}
