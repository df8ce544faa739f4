//! The Cloud Tasks API over REST: its paths, its names, and Protocol Buffers' mapping to JSON.

use std::fmt::Debug;

use http::Request;

use crate::{
    http::RUNTIME,
    names, raw_fields,
    task_wire::{
        Call,
        json::{Enums, Json, length, moment},
        messages::{Queue, Task},
    },
};

/// The input is `method|path|body`. Checks that whatever the API would keep of a queue or a task
/// reads back from its JSON, and that a task's name splits into its parts.
pub(crate) fn task(input: &[u8]) {
    let [method, path, body] = raw_fields(input);
    let Ok(request) = Request::builder().method(method).uri(path).body(()) else { return };
    let call = RUNTIME.block_on(Call::read(request.into_parts().0, body.to_vec().into()));
    let Ok((_, Call::Rest(json, enums))) = call else { return };

    if let Ok(queue) = Queue::read(json["queue"].clone()) {
        let limits = queue.rate_limits.filter(|it| it.max_dispatches_per_second.is_finite());
        let retry = queue.retry_config.filter(|it| {
            let all = [it.max_retry_duration, it.min_backoff, it.max_backoff];
            all.into_iter().flatten().all(|duration| length(duration).is_some())
        });
        assert_reads_back(
            Queue { rate_limits: limits, retry_config: retry, purge_time: None, ..queue },
            enums,
        );
    }
    if let Ok(task) = Task::read(json["task"].clone()) {
        if let Ok((queue, id)) = names::task(&task.name) {
            assert_eq!(format!("{queue}/tasks/{id}"), task.name);
            assert_eq!((names::queue(queue).ok(), names::id(&task.name)), (Some(queue), id));
            assert!(queue.len() <= 255, "a queue's name is also a topic");
        }
        let kept = Task {
            schedule_time: task.schedule_time.filter(|&time| moment(time).is_some()),
            dispatch_deadline: task.dispatch_deadline.filter(|&it| length(it).is_some()),
            create_time: None,
            first_attempt: None,
            last_attempt: None,
            ..task
        };
        assert_reads_back(kept, enums);
    }
}

#[track_caller]
fn assert_reads_back<T: Json + PartialEq + Debug>(message: T, enums: Enums) {
    assert_eq!(T::read(message.write(enums)), Ok(message));
}
