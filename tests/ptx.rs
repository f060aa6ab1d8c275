//! Checks the instructions of the compiled kernels. The simulator shows that fences and waits stand
//! where they must, but it replaces `ptx.cuh`, and so cannot show which instructions they become.

use std::fs;

/// Instructions that order memory, and so must have system scope.
const ORDERING: [&str; 9] = [
    "ld.acquire",
    "ld.relaxed",
    "st.relaxed",
    "st.release",
    "fence.acq_rel",
    "fence.acquire",
    "fence.release",
    "fence.sc",
    "atom.relaxed",
];

/// The name and the text of every module, for every architecture.
fn modules() -> Vec<(String, String)> {
    let files = fs::read_dir(concat!(env!("OUT_DIR"), "/kernels"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let modules = files.filter(|path| path.extension().is_some_and(|extension| extension == "ptx"));
    modules.map(|path| (path.display().to_string(), fs::read_to_string(path).unwrap())).collect()
}

fn instructions(text: &str) -> impl Iterator<Item = &str> {
    (text.lines())
        .filter_map(|line| line.split_whitespace().find(|word| !word.starts_with(['@', '{'])))
        .map(|word| word.trim_end_matches(';'))
}

/// It could miss a peer's write, or it ends the process's use of the GPU.
fn is_forbidden(instruction: &str) -> bool {
    let is_one_of = |starts: &[&str]| starts.iter().any(|start| instruction.starts_with(start));
    is_one_of(&ORDERING) && !instruction.contains(".sys")
        || instruction.starts_with("ld.") && instruction.contains(".nc")
        || is_one_of(&["ld.volatile", "st.volatile", "trap"])
}

/// The text of each kernel whose name has `part`.
fn kernels(part: &str) -> Vec<String> {
    let modules = modules();
    let functions = modules.iter().flat_map(|(_, text)| text.split("\n}\n"));
    let is_named = |line: &str| line.contains(".entry") && line.contains(part);
    let kernels: Vec<_> =
        functions.filter(|text| text.lines().any(is_named)).map(str::to_owned).collect();
    assert!(!kernels.is_empty(), "no kernel named {part} was built");
    kernels
}

#[test]
fn no_kernel_has_a_forbidden_instruction() {
    for (name, text) in modules() {
        assert_eq!(instructions(&text).find(|found| is_forbidden(found)), None, "in {name}");
    }
    assert!(!kernels("_ldst").iter().any(|kernel| kernel.contains("cp.async.bulk")));
}

#[test]
fn each_weakening_is_forbidden() {
    let kernel = &kernels("dispatch_ldst")[0];
    for (from, to) in [
        ("st.relaxed.sys", "st.relaxed.gpu"),
        ("fence.acq_rel.sys", "fence.acq_rel.gpu"),
        ("ld.global.", "ld.global.nc."),
        ("ld.acquire.sys", "ld.volatile"),
        ("ret;", "trap;"),
    ] {
        assert!(instructions(&kernel.replace(from, to)).any(is_forbidden), "{from} became {to}");
    }
}

#[test]
fn fences_and_waits_become_their_instructions() {
    let with_tma =
        ["fence.proxy.async.shared::cta", "fence.proxy.async.global", "cp.async.bulk.wait_group"];
    let with_flags = ["ld.acquire.sys.global.u64", "fence.acq_rel.sys"];
    let polled_together =
        ["ld.relaxed.sys.global.v2.u64", "fence.acquire.sys", "fence.release.sys"];
    let before_sm_90 = ["ld.acquire.sys.global.v2.u64", "fence.acq_rel.sys"];
    for kernel in kernels("ferro_ep_ll_") {
        let has_all = |wanted: &[&str]| {
            wanted.iter().all(|&it| instructions(&kernel).any(|found| found == it))
        };
        assert!(
            has_all(&polled_together) || has_all(&before_sm_90),
            "a low-latency kernel lacks one"
        );
    }
    for (part, wanted) in [
        ("dispatch_tma", &with_tma[..]),
        ("ferro_ep_dispatch", &with_flags),
        ("ferro_ep_combine", &with_flags),
    ] {
        for (kernel, instruction) in
            kernels(part).iter().flat_map(|kernel| wanted.iter().map(move |it| (kernel, it)))
        {
            assert!(
                instructions(kernel).any(|found| found == *instruction),
                "{part} lacks {instruction}"
            );
        }
    }
}
