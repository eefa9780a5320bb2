services:
  main:
    depends_on: [notes]
    environment: {NOTES_HOST: notes}
    volumes: ["shared:/shared"]
  notes:
    build: .
    command: [notes-server]
    expose: ["8000"]
    volumes: ["shared:/shared", "./seed.txt:/seed.txt"]
volumes:
  shared: {}
