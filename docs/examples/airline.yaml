# An airline's rules for its booking agent. The tools and the rules are those of the airline domain
# of tau-bench and tau2-bench (Sierra Research, MIT licence), in our own words.
#
# The airline revised its terms, so each agent says which it works under: tau-bench's with
# kv.register_agent(metadata={"terms": "2024"}), and tau2-bench's with "2025".
name: airline

remember:
  email_message:
    kind: step.message
    verb: GET
    when: input.?text.orValue("").contains("@")
    key: input.text
    value: input.text.lowerAscii()
  membership: {tool: get_user_details, key: input.user_id, value: result.membership}
  payment_methods:
    - {tool: get_user_details, key: input.user_id, value: "result.payment_methods.map(id, id)"}
    - tool: send_certificate
      when: payment_methods(input.user_id) != null
      key: input.user_id
      value: >-
        payment_methods(input.user_id)
        + result.split(" ").filter(word, word.startsWith("certificate_"))
  reservation:
    tool: &gives-a-reservation
      [get_reservation_details, book_reservation, update_reservation_*, cancel_reservation]
    key: result.reservation_id
  # After a change of cabin, the older booking system goes on showing the first one.
  cabin:
    - {tool: *gives-a-reservation, key: result.reservation_id, value: result.cabin, first: true}
    - {tool: update_reservation_flights, key: result.reservation_id, value: input.cabin}
  was_changed:
    tool: [update_reservation_flights, cancel_reservation]
    key: result.reservation_id
    value: true
  route:
    - {tool: search_*, each: result.flatten(), key: item.flight_number, value: item}
    - {tool: *gives-a-reservation, each: result.flights, key: item.flight_number, value: item}
  status: {tool: get_flight_status, key: [input.flight_number, input.date]}

define:
  revised_terms: agent.metadata.terms == "2025"
  free_bags:
    "2024":
      regular: {basic_economy: 0, economy: 1, business: 2}
      silver: {basic_economy: 1, economy: 2, business: 3}
      gold: {basic_economy: 2, economy: 3, business: 3}
    "2025":
      regular: {basic_economy: 0, economy: 1, business: 2}
      silver: {basic_economy: 1, economy: 2, business: 3}
      gold: {basic_economy: 2, economy: 3, business: 4}

  # A new booking describes itself. Any other call names a reservation.
  trip: "has(input.user_id) ? input : reservation(input.reservation_id)"
  trip_cabin: "has(input.user_id) ? input.cabin : cabin(input.reservation_id)"
  customer: trip.user_id
  profile_was_read: membership(customer) != null
  payments: >-
    has(input.payment_id) ? [input.payment_id] : input.payment_methods.map(p, p.payment_id)
  has_bags: input.total_baggages != 0 || input.nonfree_baggages != 0
  allowance: >-
    free_bags[agent.metadata.terms][membership(customer)][trip_cabin] * double(size(trip.passengers))

  # The airline's dates and times are Eastern Standard Time. A flight whose status nobody read is
  # taken to have flown once its day is over.
  booked_at: timestamp(trip.created_at + "-05:00")
  has_flown: >-
    trip.flights.exists(f, status([f.flight_number, f.date]) == null
      ? timestamp(f.date + "T23:59:59-05:00") < now
      : status([f.flight_number, f.date]) in ["flying", "landed"])

  old_flights: trip.flights.map(f, [f.flight_number, f.date])
  new_flights: input.flights.map(f, [f.flight_number, f.date])
  changes_flights: >-
    old_flights.exists(f, !(f in new_flights)) || new_flights.exists(f, !(f in old_flights))
  routes_were_read: input.flights.all(f, route(f.flight_number) != null)
  first_leg: input.flights.filter(f, input.flights.all(other, f.date <= other.date))[0]
  last_leg: input.flights.filter(f, input.flights.all(other, f.date >= other.date)).reverse()[0]

  # A certificate names no reservation, so any of the customer's that was read may justify it.
  customers_trips: reservation.values().filter(r, r.user_id == input.user_id)
  cancelled_trips: >-
    customers_trips.filter(r, !revised_terms
      || r.flights.exists(f, status([f.flight_number, f.date]) == "cancelled"))
  delayed_trips: >-
    customers_trips.filter(r, !revised_terms
      || r.flights.exists(f, status([f.flight_number, f.date]) == "delayed"))

policies:
  - name: Change only a reservation that was looked up
    tool: [update_reservation_*, cancel_reservation]
    require: reservation(input.reservation_id) != null

  - name: Act only for a customer who gave their own user id
    description: By itself, or as the name in their e-mail address.
    tool: [book_reservation, update_reservation_*, cancel_reservation, send_certificate]
    require: said(customer) || email_message.values().exists(text, text.contains(customer + "@"))

  - name: Use only payment methods in the customer's profile
    tool: [book_reservation, update_reservation_flights, update_reservation_baggages]
    when: profile_was_read
    require: payments.all(id, id in payment_methods(customer))

  - name: A booking has at most five passengers
    tool: book_reservation
    require: size(input.passengers) <= 5

  - name: A booking is paid with at most one certificate, one credit card and three gift cards
    tool: book_reservation
    require:
      - size(payments.filter(id, id.startsWith("certificate"))) <= 1
      - size(payments.filter(id, id.startsWith("credit_card"))) <= 1
      - size(payments.filter(id, id.startsWith("gift_card"))) <= 3

  - name: A change is paid by card, and not with a certificate
    tool: [update_reservation_flights, update_reservation_baggages]
    require: '!input.payment_id.startsWith("certificate")'

  - name: Charge for exactly the bags beyond the free allowance
    tool: [book_reservation, update_reservation_baggages]
    when: has_bags && profile_was_read
    require: input.nonfree_baggages == math.greatest(0.0, input.total_baggages - allowance)

  - name: Bags can be added, and not removed
    tool: update_reservation_baggages
    require: input.total_baggages >= trip.total_baggages

  - name: The number of passengers stays the same
    tool: update_reservation_passengers
    require: size(input.passengers) == size(trip.passengers)

  - name: Basic economy keeps its flights, unless it is upgraded
    tool: update_reservation_flights
    when: changes_flights
    require: trip_cabin != "basic_economy" || input.cabin != "basic_economy"

  - name: New flights keep the trip's start, destination and end
    tool: update_reservation_flights
    when: changes_flights && routes_were_read
    require:
      - route(first_leg.flight_number).origin == trip.flights[0].origin
      - input.flights.exists(f, route(f.flight_number).destination == trip.destination)
      - route(last_leg.flight_number).destination == trip.flights.reverse()[0].destination

  - name: Under the revised terms, the cabin changes only before the first flight
    tool: update_reservation_flights
    when: revised_terms && input.cabin != trip_cabin
    require: "!has_flown"

  - name: Cancel only before the first flight
    tool: cancel_reservation
    require: "!has_flown"

  - name: Cancel only within a day of booking, in business, with insurance, or if the airline did
    description: Whether the insurance covers the customer's reason is for the agent to judge.
    tool: cancel_reservation
    require: >-
      now - booked_at <= duration("24h") || trip_cabin == "business" || trip.insurance == "yes"
      || trip.flights.exists(f, status([f.flight_number, f.date]) == "cancelled")

  - name: Compensate only silver and gold members, insured trips and business class
    tool: send_certificate
    when: profile_was_read
    require: >-
      membership(customer) in ["silver", "gold"]
      || customers_trips.exists(r, r.insurance == "yes" || cabin(r.reservation_id) == "business")

  - name: Pay 100 a passenger for a cancelled flight, or 50 for a delay that changed the trip
    description: Under the earlier terms the agent cannot read a status, and takes the customer's word.
    tool: send_certificate
    require: >-
      cancelled_trips.exists(r, input.amount == 100.0 * double(size(r.passengers)))
      || delayed_trips.exists(r, input.amount == 50.0 * double(size(r.passengers))
        && was_changed(r.reservation_id) != null)

  # The airline's rules do not make the agent read these facts, and without them the policies above
  # cannot judge. Remove `then: warn`, and an unread fact blocks the call.
  - name: Read the profile before charging or compensating
    tool: [book_reservation, update_reservation_flights, update_reservation_baggages, send_certificate]
    require: profile_was_read
    then: warn

  - name: Search for a flight before moving a customer to it
    tool: update_reservation_flights
    require: routes_were_read
    then: warn
