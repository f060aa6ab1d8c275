//! Without a launcher.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Ran, SMALL, briefly, number, program};

#[test]
fn check_covers_both_layouts_and_memories_by_default() {
    let ran = Ran::of(&mut program(&format!("check {SMALL}")));
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""), "{ran:?}");
    assert!(ran.stdout.contains("2 ranks as threads"), "{ran:?}");
    assert_eq!(ran.stdout.lines().filter(|line| line.ends_with(" ok")).count(), 8, "{ran:?}");
}

#[test]
fn lists_give_one_record_for_each_combination() {
    let args = "check --json --backend host --ranks 3 --hidden 144 --tokens 0,1,20 \
                --dtype bf16,fp16,fp32,fp8,fp8-fused --layout compact,expert --memory shared,ordinary";
    let records = Ran::of(&mut program(args)).records();
    let key = |record: &serde_json::Value| {
        ["op", "dtype", "layout", "memory", "tokens"].map(|field| record[field].to_string())
    };
    // Five payloads are dispatched, and three combined.
    assert_eq!(records.len(), (5 + 3) * 2 * 2 * 3);
    assert_eq!(records.iter().map(key).collect::<HashSet<_>>().len(), records.len());
    assert!(records.iter().all(|record| record["remote_bytes"] == record["min_remote_bytes"]));
}

#[test]
fn bench_reports_times_floors_and_bytes() {
    // With two experts and top-2, each token crosses to the one other rank.
    let args = format!("bench --json {SMALL} --experts 2 --topk 2 --repeats 2");
    let records = Ran::of(&mut program(&args)).records();
    let ops: Vec<_> = records.iter().map(|record| record["op"].as_str().unwrap()).collect();
    assert_eq!(ops, ["dispatch", "combine"]);
    for record in &records {
        assert_eq!((&record["backend"], &record["handle"]), (&"host".into(), &"fd".into()));
        assert_eq!(record["remote_bytes"], 2 * 33 * 288);
        assert_eq!(record["min_remote_bytes"], 2 * 33 * 288);
        let floor_us = f64::from(2 * (33 + 66) * 288) / number(record, "copy_gbps") / 1e3;
        assert!((number(record, "floor_us") / floor_us - 1.0).abs() < 0.02, "{record}");
        let of_floor = number(record, "floor_us") / number(record, "us");
        assert!((number(record, "of_floor") - of_floor).abs() < 0.002, "{record}");
    }
}

#[test]
fn bench_sweeps_tunings_beside_the_defaults_and_names_the_fastest() {
    let args = format!("bench --json {SMALL} --op dispatch --repeats 1 --chunk-tokens 4,8 --lag 1");
    let ran = Ran::of(&mut program(&args));
    let records = ran.records();
    let chunks: Vec<_> = records.iter().map(|record| record["chunk_tokens"].as_u64()).collect();
    assert_eq!(chunks, [None, Some(4), Some(8)]);
    let best = records.iter().min_by(|a, b| number(a, "us").total_cmp(&number(b, "us"))).unwrap();
    let flags =
        best["chunk_tokens"].as_u64().map(|chunk| format!("--chunk-tokens {chunk} --lag 1"));
    let line = format!(
        "tokens): {}, {:.1} us",
        flags.unwrap_or("the defaults".into()),
        number(best, "us")
    );
    assert!(ran.stderr.contains(&line), "{line}: {ran:?}");
}

#[test]
fn the_seed_decides_the_routing() {
    let rows = |seed| {
        let args = format!("check --json {SMALL} --ranks 8 --layout compact --seed {seed}");
        Ran::of(&mut program(&args)).records()[0]["rows"].clone()
    };
    assert_eq!(rows(1), rows(1));
    assert_ne!(rows(1), rows(2));
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_limit() {
    for (args, words) in [
        ("check --frobnicate", &["--frobnicate"][..]),
        ("check --layout diagonal", &["compact", "expert"]),
        ("check --ranks 0", &["1..=256"]),
        ("check --experts 2049", &["2048"]),
        ("check --hidden 100", &["100", "multiple of 8"]),
        ("check --hidden 0", &["hidden is 0"]),
        ("check --topk 0", &["top-k is 0", "1 to 32"]),
        ("check --topk 33", &["33", "1 to 32"]),
        ("check --tokens 18446744073709551615", &["tokens a rank"]),
        ("check --ranks 8 --tokens 2000000", &["at most 524288 tokens"]),
        ("check --dtype fp8 --hidden 24", &["24", "multiple of 16"]),
        ("check --dtype fp8 --op combine", &["FP8", "bf16"]),
        ("check --topology ring", &["vnode:N"]),
        ("check --layer 3", &["--routing"]),
        ("check --cuda-aware-mpi", &["mpirun"]),
        ("bench --sms 0", &["--sms"]),
        ("bench --warps 8,17", &["warps is 17", "1 to 16"]),
        ("bench --repeats 0", &["--repeats"]),
        ("bench --timeout-ms 0", &["--timeout-ms"]),
    ] {
        Ran::of(&mut program(args)).assert_fails(2, words);
    }
    assert_eq!(Ran::of(&mut program("")).code, Some(2));
}

#[test]
fn what_the_machine_cannot_do_exits_with_1() {
    let mut without_gpu = program("check --backend cuda");
    Ran::of(without_gpu.env("CUDA_VISIBLE_DEVICES", ""))
        .assert_fails(1, &["GPU", "--backend host"]);
    Ran::of(&mut program(&format!("check {SMALL} --handle fabric"))).assert_fails(1, &["fabric"]);
}

#[test]
fn an_oversized_job_is_refused_before_its_routing_is_made() {
    for (flags, words) in [
        ("--ranks 32 --tokens 100000 --hidden 65536", &["MiB", "--tokens"]),
        ("--ranks 8 --tokens 500000 --topk 1 --hidden 65536 --dtype fp32", &["MiB", "--tokens"]),
        (
            "--ranks 2 --tokens 400000 --hidden 8 --layout expert --mode latency",
            &["latency mode", "4096"],
        ),
    ] {
        Ran::of(&mut briefly(&format!("check --backend host {flags}"))).assert_fails(1, words);
    }
}

#[test]
fn the_smallest_job_runs_under_a_limit_on_address_space() {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", &format!("ulimit -v {} && exec \"$0\" check --json {SMALL}", 16 << 20)]);
    assert_eq!(Ran::of(command.arg(crate::PROGRAM)).records().len(), 8);
}

/// No handler delays it: the signal itself ends the process, whatever its ranks are waiting for.
#[test]
fn ctrl_c_ends_a_run() {
    let mut command = std::process::Command::new("env");
    command.args(["--default-signal=INT", crate::PROGRAM, "bench", "--repeats", "1000000"]);
    let mut child = command.args(SMALL.split(' ')).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
}

#[test]
fn a_closed_stdout_is_an_error_not_a_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ran = Ran::of(program(&format!("check {SMALL}")).stdout(writer));
    ran.assert_fails(1, &["cannot write"]);
}

/// With this setting, Open MPI aborts any process that initialises it.
#[test]
fn mpi_is_left_alone() {
    let mut command = program(&format!("check --json {SMALL}"));
    assert_eq!(Ran::of(command.env("OMPI_MCA_pml", "absent")).records().len(), 8);
}

#[test]
fn a_round_trip_counts_both_ways_in_the_chosen_mode() {
    for (choice, mode) in [("auto", "latency"), ("throughput", "throughput")] {
        let args = format!(
            "bench --json {SMALL} --experts 2 --topk 2 --repeats 2 --op round-trip \
             --dtype fp8-fused --mode {choice}"
        );
        let [record] = &Ran::of(&mut program(&args)).records()[..] else {
            panic!("not one record")
        };
        assert_eq!((&record["mode"], &record["layout"]), (&mode.into(), &"expert".into()));
        // 144 bytes and two scales go out, and 144 BF16 values come back.
        assert_eq!(record["remote_bytes"], 2 * 33 * (144 + 8 + 288));
        assert_eq!(record["min_remote_bytes"], record["remote_bytes"]);
    }
}
