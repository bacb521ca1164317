//! Reads files on several threads, and hands the results over in order.

use std::sync::mpsc::sync_channel;
use std::thread;

use crate::Error;

/// Each thread holds one result, so this bounds memory.
const MOST_THREADS: usize = 6;

/// Calls `take` with each item's index and `work(item)`, in the order of `items`.
pub fn in_order<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
    mut take: impl FnMut(usize, R),
) -> Result<(), Error> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let threads = threads.min(MOST_THREADS).min(items.len());
    thread::scope(|scope| {
        let work = &work;
        let start = |first: usize| {
            let (sender, receiver) = sync_channel(0);
            let share = items.iter().skip(first).step_by(threads);
            // A send fails once an error has dropped the receivers, which ends the thread.
            scope.spawn(move || share.map(work).all(|result| sender.send(result).is_ok()));
            receiver
        };
        let receivers: Vec<_> = (0..threads).map(start).collect();
        for index in 0..items.len() {
            // Only a panic closes a channel early, and the scope passes that on.
            let Ok(result) = receivers[index % threads].recv() else {
                break;
            };
            take(index, result?);
        }
        Ok(())
    })
}
