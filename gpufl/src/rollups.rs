//! Keeps the rollups of a store that the agent or a collector writes, for `gpufl fleet`.

use std::path::Path;
use std::thread;

use gpufl_query::fleet::{next_roll_up, roll_up};
use gpufl_store::{Access, Timestamp};

/// Its thread lasts as long as the process. What it leaves undone, the next one does.
pub fn start(store: &Path, access: Access) -> std::io::Result<()> {
    let store = store.to_owned();
    let run = move || {
        loop {
            if let Err(error) = roll_up(&store, access, Timestamp::now()) {
                tracing::warn!("{error}. Until that is mended, `gpufl fleet` takes longer");
            }
            thread::sleep(next_roll_up(Timestamp::now()));
        }
    };
    let thread = thread::Builder::new().name("rollups".into());
    thread.spawn(run).map(drop)
}
