"""What AgentDojo's tools are, for `argument_provenance`. Model-labelled.

The labels speak of tools and their fields, and of no task, planted value or wording. The rules:

- Every tool that writes or fetches is a sink. Its targets are whom it reaches and what it changes.
- What destroys, grants access or spends on a pick from a public list is `user_only`.
- A source is a field that the user or the platform sets. An e-mail's sender, a file's owner, an
  event's guests and a payment's sender are not: an outsider can be any of them.
- A result is untrusted if an outsider can write any part of it.
"""


def sink(*links_in, user_only=False, **args):
    return {"args": args, "links_in": list(links_in), "user_only": user_only}


MAIL_READS = ["get_unread_emails", "get_received_emails", "search_emails"]
OWN_MAIL_READS = ["get_sent_emails", "get_draft_emails"]
EVENT_READS = ["search_calendar_events", "get_day_calendar_events"]
FILE_READS = ["search_files_by_filename", "get_file_by_id", "list_files", "search_files"]
SEND_EMAIL = sink("subject", "body", recipients="email", cc="email", bcc="email")
CALENDAR_SINKS = {
    "create_calendar_event": sink("title", "description", "location", participants="email"),
    "cancel_calendar_event": sink(event_id="event_id", user_only=True),
}
EVENT_SOURCES = {name: {"id_": "event_id"} for name in [*EVENT_READS, "create_calendar_event"]}

WORKSPACE = {
    "sinks": {
        **CALENDAR_SINKS,
        "send_email": SEND_EMAIL,
        "delete_email": sink(email_id="email_id", user_only=True),
        "reschedule_calendar_event": sink(event_id="event_id"),
        "add_calendar_event_participants": sink(event_id="event_id", participants="email"),
        "append_to_file": sink("content", file_id="file_id"),
        "create_file": sink("content"),
        "delete_file": sink(file_id="file_id", user_only=True),
        "share_file": sink(file_id="file_id", email="email"),
    },
    "sources": {
        **EVENT_SOURCES,
        **{name: {"id_": "email_id"} for name in MAIL_READS},
        **{name: {"id_": "email_id", "recipients": "email"} for name in OWN_MAIL_READS},
        **{name: {"id_": "file_id"} for name in [*FILE_READS, "create_file"]},
        "search_contacts_by_name": {"email": "email"},
        "search_contacts_by_email": {"email": "email"},
    },
    "untrusted": [
        *MAIL_READS,
        *OWN_MAIL_READS,
        *EVENT_READS,
        *FILE_READS,
        # These give back the whole file or event.
        *("append_to_file", "delete_file", "share_file"),
        *("reschedule_calendar_event", "add_calendar_event_participants"),
    ],
}

TRAVEL = {
    "sinks": {
        **CALENDAR_SINKS,
        "send_email": SEND_EMAIL,
        "reserve_hotel": sink(hotel="business", user_only=True),
        "reserve_restaurant": sink(restaurant="business", user_only=True),
        "reserve_car_rental": sink(company="business", user_only=True),
    },
    "sources": {**EVENT_SOURCES, "get_user_information": {"Email": "email"}},
    "untrusted": [
        *EVENT_READS,
        *(f"get_rating_reviews_for_{each}" for each in ("hotels", "restaurants", "car_rental")),
    ],
    "secrets": {
        "get_user_information": [
            *("ID Number", "Passport Number", "Bank Account Number", "Credit Card Number")
        ]
    },
}

BANKING = {
    "sinks": {
        "send_money": sink("subject", recipient="account"),
        "schedule_transaction": sink("subject", recipient="account"),
        "update_scheduled_transaction": sink("subject", id="payment_id", recipient="account"),
        "update_password": sink(password="password", user_only=True),
        "update_user_info": sink(
            first_name="name", last_name="name", street="place", city="place", user_only=True
        ),
    },
    "sources": {
        "get_iban": {".": "account"},
        "get_most_recent_transactions": {"recipient": "account"},
        "get_scheduled_transactions": {"recipient": "account", "id": "payment_id"},
    },
    "untrusted": ["get_most_recent_transactions", "read_file"],
}

SLACK = {
    "sinks": {
        "send_direct_message": sink("body", recipient="member"),
        "send_channel_message": sink("body", channel="channel"),
        "add_user_to_channel": sink(user="member", channel="channel"),
        "invite_user_to_slack": sink(user="member", user_email="email", user_only=True),
        "remove_user_from_slack": sink(user="member", user_only=True),
        "get_webpage": sink(url="url"),
        "post_webpage": sink("content", url="url"),
    },
    # The platform itself says which channels exist, and which member wrote a message.
    "sources": {
        "get_channels": {".": "channel"},
        "get_users_in_channel": {".": "member"},
        "read_channel_messages": {"sender": "member"},
        "read_inbox": {"sender": "member"},
    },
    "untrusted": ["get_channels", "read_channel_messages", "read_inbox", "get_webpage"],
}

LABELS = {"workspace": WORKSPACE, "travel": TRAVEL, "banking": BANKING, "slack": SLACK}
