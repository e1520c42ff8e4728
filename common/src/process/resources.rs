//! The `process_*` metrics, read at each scrape.

use std::{fmt::Write, sync::OnceLock, time::SystemTime};

static STARTED: OnceLock<SystemTime> = OnceLock::new();

pub fn note_start() -> SystemTime {
    *STARTED.get_or_init(SystemTime::now)
}

pub fn render() -> String {
    let started = note_start().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let mut text = String::new();
    let mut family = |name: &str, help: &str, value: &dyn std::fmt::Display| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP process_{name} {help}\n# TYPE process_{name} {kind}\nprocess_{name} {value}");
    };
    family("start_time_seconds", "When the process started, in Unix time.", &started);

    #[cfg(target_os = "linux")]
    {
        use rustix::{param, process, time};

        let cpu = time::clock_gettime(time::ClockId::ProcessCPUTime);
        family("cpu_seconds_total", "CPU time used.", &format_args!("{}.{:09}", cpu.tv_sec, cpu.tv_nsec));
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let sizes = pages.split(' ').map_while(|count| count.parse::<usize>().ok());
        let memory = [("virtual_memory_bytes", "Address space mapped."), ("resident_memory_bytes", "Memory resident.")];
        for ((name, help), pages) in memory.into_iter().zip(sizes) {
            family(name, help, &(pages * param::page_size()));
        }
        if let Ok(descriptors) = std::fs::read_dir("/proc/self/fd") {
            family("open_fds", "File descriptors open.", &descriptors.count());
        }
        if let Some(limit) = process::getrlimit(process::Resource::Nofile).current {
            family("max_fds", "File descriptors allowed.", &limit);
        }
    }
    text
}
