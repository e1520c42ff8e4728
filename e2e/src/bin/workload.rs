//! What the test pods run: `write FILE TEXT` and then idle, `expect FILE TEXT` and exit, or just idle.

use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {}
        [verb, file, text] if verb == "write" => fs::write(file, text)?,
        [verb, file, text] if verb == "expect" => {
            ensure!(fs::read_to_string(file)? == *text, "{file} holds something else");
            return Ok(());
        }
        _ => bail!("usage: workload [write|expect FILE TEXT]"),
    }
    loop {
        thread::park();
    }
}
