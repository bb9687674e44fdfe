name: office-hours
define:
  hour: now.getHours("Europe/Amsterdam")
  day: now.getDayOfWeek("Europe/Amsterdam")  # Sunday is 0.
policies:
  - name: Deploy to production on weekdays, from 9 to 17
    tool: deploy
    when: input.target != "staging"
    require: [day >= 1 && day <= 5, hour >= 9 && hour < 17]
